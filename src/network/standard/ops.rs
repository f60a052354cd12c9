//! The ops that need nothing but tensors. Those along an axis take the last.

use crate::error::Result;
use crate::network::{OpPlugin, Table};
use crate::tensor::DynTensor;

type X<T = f32> = DynTensor<T>;

pub(super) fn add_all(ops: &mut Table<OpPlugin>) -> Result<()> {
    macro_rules! methods {
        (of one: $($unary:ident)*; of two: $($binary:ident)*; along an axis: $($along:ident)*) => {
            $(ops.add(stringify!($unary), OpPlugin::new(|x: &X| x.$unary()))?;)*
            $(ops.add(stringify!($binary), OpPlugin::new(|(a, b): &(X, X)| a.$binary(b)))?;)*
            $(ops.add(stringify!($along), OpPlugin::new(|x: &X| x.$along::<-1>()))?;)*
        };
    }
    methods! {
        of one: abs sign square exp log log1p sqrt rsqrt sin cos tanh erf floor round sigmoid relu gelu gelu_tanh silu
            softplus relu6 selu mish hardsigmoid hardswish is_nan is_finite detach;
        of two: pow minimum maximum eq ne lt le gt ge matmul;
        along an axis: sum prod mean max min logsumexp argmax argmin softmax log_softmax cumsum flip
    }
    let others = [
        ("neg", OpPlugin::new(|x: &X| -x)),
        ("add", OpPlugin::new(|(a, b): &(X, X)| a + b)),
        ("sub", OpPlugin::new(|(a, b): &(X, X)| a - b)),
        ("mul", OpPlugin::new(|(a, b): &(X, X)| a * b)),
        ("div", OpPlugin::new(|(a, b): &(X, X)| a / b)),
        ("select", OpPlugin::new(|(mask, a, b): &(X<bool>, X, X)| mask.select(a, b))),
        ("var", OpPlugin::new(|x: &X| x.var::<-1>(1))),
        ("std", OpPlugin::new(|x: &X| x.std::<-1>(1))),
        ("sort", OpPlugin::new(|x: &X| x.sort::<-1>().0)),
        ("transpose", OpPlugin::new(|x: &X| x.transpose::<-2, -1>())),
        ("tril", OpPlugin::new(|x: &X| x.tril(0))),
        ("triu", OpPlugin::new(|x: &X| x.triu(0))),
        ("cat", OpPlugin::new(|(a, b): &(X, X)| a.cat::<-1, _>(b))),
        ("gather", OpPlugin::new(|(x, index): &(X, X<i64>)| x.gather::<-1, _>(index))),
        ("gather_rows", OpPlugin::new(|(x, index): &(X, X<i64>)| x.gather_rows(index))),
        ("scatter", OpPlugin::new(|(x, index, values): &(X, X<i64>, X)| x.scatter::<-1, _>(index, values))),
        (
            "scatter_add",
            OpPlugin::new(|(x, index, values): &(X, X<i64>, X)| x.scatter_add::<-1, _>(index, values)),
        ),
        ("attention", OpPlugin::new(|(q, k, v): &(X, X, X)| q.attention(k, v))),
        ("causal_attention", OpPlugin::new(|(q, k, v): &(X, X, X)| q.causal_attention(k, v))),
    ];
    others.into_iter().try_for_each(|(name, op)| ops.add(name, op))
}
