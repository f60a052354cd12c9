//! Every op, as a function of two tensors of one shape with three axes.
//!
//! `tests/fixtures/make_pytorch.py` has the same functions under the same names.

use shapewise::prelude::*;
use shapewise::shape::{Ceil, Dyn, Padded};
use shapewise::{Float, Resampling};

pub struct Case<T> {
    pub name: &'static str,
    /// The smallest size that each axis may have.
    #[allow(dead_code, reason = "only the tests, which share this file, vary the sizes")]
    pub smallest: usize,
    pub op: fn(&DynTensor<T>, &DynTensor<T>) -> DynTensor<T>,
}

fn n<T: Float>(value: f64) -> T {
    Tensor::<shape![], f64>::full(value).cast().item().unwrap()
}

fn positive<T: Float>(x: &DynTensor<T>) -> DynTensor<T> {
    x * x + n::<T>(0.5)
}

fn whole<T: Float>(x: &DynTensor<T>) -> DynTensor<i32> {
    (x * n::<T>(4.0)).cast()
}

/// Indices below `bound`, with repeats, on no device of their own.
fn indices(sizes: &[usize], bound: usize) -> DynTensor<i64> {
    let (i, bound) = (DynTensor::<i64>::arange_sized(Sizes::any(sizes)), bound as i64);
    let mixed = &i * &i + &i / 2;
    &mixed - &mixed / bound * bound
}

fn size<T: Float>(x: &DynTensor<T>, axis: usize) -> usize {
    x.sizes()[axis]
}

/// `[2, channels, 2, 2]` from the corners of `b`, as a convolution's weight.
fn filters<T: Float>(b: &DynTensor<T>) -> DynTensor<T> {
    let corner = b.narrow::<1, Const<2>>(0).narrow::<2, Const<2>>(0);
    Tensor::stack::<0, _>([&corner, &corner.flip::<0>().sin()])
}

macro_rules! cases {
    ($a:ident, $b:ident; $($smallest:literal: $($name:ident = $op:expr,)*;)*) => {
        vec![$($(Case { name: stringify!($name), smallest: $smallest, op: |$a, #[allow(unused_variables)] $b| $op.into_dyn() },)*)*]
    };
}

pub fn catalog<T: Float>() -> Vec<Case<T>> {
    cases! { a, b;
        0:
        add = a + b.sum_keep::<1>(),
        sub = a.sum::<0>() - b,
        mul = a * b,
        div = a / positive(b),
        neg = -a,
        pow = positive(a).pow(b.tanh()),
        pow_number = a.pow(n::<T>(3.0)) + b.pow(n::<T>(2.0)),
        exp = a.exp(),
        log = positive(a).log(),
        log1p = positive(a).log1p(),
        sqrt = positive(a).sqrt(),
        rsqrt = positive(a).rsqrt(),
        abs = a.abs(),
        sign = a.sign() * b,
        sin = a.sin(),
        cos = a.cos(),
        tanh = a.tanh(),
        tan = a.sin().tan(),
        inverse_trigonometry = (a.sin() * n::<T>(0.9)).asin() + (b.sin() * n::<T>(0.9)).acos() * a.atan(),
        hyperbolic = a.sinh() + b.cosh() * n::<T>(0.5),
        inverse_hyperbolic = a.asinh() + (positive(b) + n::<T>(0.6)).acosh() * (a.sin() * n::<T>(0.9)).atanh(),
        logaddexp = a.logaddexp(b.sum_keep::<1>()),
        erf = a.erf(),
        sigmoid = a.sigmoid(),
        relu = a.relu(),
        gelu = a.gelu(),
        gelu_tanh = a.gelu_tanh(),
        silu = a.silu(),
        softplus = a.softplus(),
        expm1 = a.expm1(),
        atan2 = a.atan2(b),
        remainders = a % (positive(b) * n::<T>(0.7)) + a.remainder(-positive(b)) * n::<T>(2.0),
        rectifiers = a.leaky_relu(0.2) * b.elu(0.7) + a.celu(1.5) * b.selu(),
        hard_activations = (a * n::<T>(4.0)).relu6() + (b * n::<T>(3.0)).hardsigmoid() * (a * n::<T>(2.0)).hardswish(),
        soft_activations = a.mish() + b.log_sigmoid() * a.softsign(),
        glu = a.cat::<1, _>(b).glu::<1>(),
        floor = a.floor() * b,
        ceil = a.ceil() * b,
        round = a.round() * b,
        bitwise = (((whole(a) & whole(b)) | !whole(b)) ^ whole(&-a)).cast::<T>() * b,
        shifts = ((whole(a) << (whole(b).abs() % 3)) + (whole(b) >> (whole(a).abs() % 3))).cast::<T>() * b,
        minimum = a.minimum(b),
        maximum = a.maximum(b),
        clamp = a.clamp(n(-0.5), n(1.0)),
        compare = (a.lt(b).cast::<T>() + a.ge(n::<T>(0.5)).cast::<T>() * n::<T>(2.0) + a.floor().eq(b.floor()).cast::<T>() * n::<T>(4.0)) * a,
        logic = ((a.gt(b) & !a.le(n::<T>(0.0))) | (a.floor().ne(b.floor()) ^ b.gt(n::<T>(1.0)))).cast::<T>() * b,
        select = a.gt(n::<T>(0.0)).select(b, a * a),
        masked_fill = a.masked_fill(&b.gt(n::<T>(0.0)), n(2.5)),
        tril = a.tril(1),
        triu = a.triu(-1),
        cast = a.cast::<f64>().square().cast::<T>() + b.cast::<i32>().cast::<T>(),
        detach = a.detach().floor() * b,
        sum_first = a.sum::<0>(),
        sum_middle = a.sum_keep::<1>(),
        sum_last = a.sum::<-1>(),
        sum_outer = a.sum_over::<axes![0, 2]>(),
        sum_all = a.sum_all(),
        prod = a.tanh().prod::<1>() + b.sin().prod_over_keep::<axes![1, 2]>().squeeze::<2>(),
        logsumexp = a.logsumexp::<1>(),
        norm = a.norm::<1>(2.0) + b.norm::<1>(1.0) + b.relu().norm::<1>(3.0) + a.relu().norm::<1>(0.0),
        any_all = (a.gt(n::<T>(1.5)).any_keep::<2>() ^ b.lt(n::<T>(1.0)).all_keep::<0>()).cast::<T>() * a,
        softmax = a.softmax::<-1>() + b.softmax::<0>(),
        log_softmax = a.log_softmax::<-1>() + b.log_softmax::<1>(),
        cumsum = a.cumsum::<1>() + b.cumsum::<2>(),
        cumprod = a.tanh().cumprod::<1>() + b.sin().relu().cumprod::<2>(),
        logcumsumexp = a.logcumsumexp::<1>() + b.logcumsumexp::<2>(),
        sort = a.sort::<1>().0 + b.sort_descending::<2>().0,
        argsort = a.sort::<2>().1.cast::<T>() * b,
        reshape = a.transpose::<0, 2>().reshape_sized(Sizes::any([size(a, 0), size(a, 1) * size(a, 2)])),
        flatten = a.flatten::<Dyn>() * b.flatten_from::<-2, Dyn>(),
        permute = a.permute::<axes![2, 0, 1]>(),
        expand = a.unsqueeze::<1>().expand_sized(Sizes::any([size(a, 0), 3, size(a, 1), size(a, 2)])),
        flip = a.flip::<1>() * b.flip::<2>(),
        pad = a.pad::<1, 2, 1>(n(1.5)).pad::<-1, 0, 3>(n(-1.0)),
        roll = a.roll::<1>(5) * b.roll::<-1>(-2),
        repeat = a.repeat::<1, 2>() * b.repeat_interleave::<1, 2>(),
        cat = a.cat::<1, _>(&b.exp()).cat::<2, _>(&b.cat::<1, _>(a)),
        stack = Tensor::stack::<-1, _>([a, b, a]),
        chunk = a.cat::<2, _>(b).chunk::<2, 2>().into_iter().reduce(|x, y| x.sin() * y).unwrap(),
        matmul = a.matmul(&b.t()),
        matmul_transposed = a.t().matmul(b),
        matmul_shared = a.matmul(&b.sum::<0>().t()),
        matmul_vectors = a.matmul(&b.sum_over::<axes![0, 1]>()).sum::<1>() + a.sum_over::<axes![0, 2]>().matmul(b).sum::<1>(),
        einsum = einsum("bij,bkj,bkl->li", &[a, b, &a.sin()]).unwrap(),
        einsum_diagonal = einsum("...ii,...ij", &[&a.matmul(&b.t()), a]).unwrap(),
        attention = a.attention(b, &(a * b)),
        causal_attention = a.causal_attention(b, &a.sin()),
        recompute = recompute(|| (a.tanh() * b).matmul(&a.t()).sin()),
        ;
        1:
        mean = a.mean_keep::<1>() * b.mean_all(),
        max = a.max::<2>() + b.max_over_keep::<axes![0, 2]>().squeeze::<0>().t(),
        min = a.min::<0>() + b.min_all(),
        var = a.var::<2>(0),
        argmax = (a.argmax_keep::<1>() + b.argmin_keep::<2>() + a.argmax_all()).cast::<T>() * b,
        topk = a.topk_sized::<2, _>(Dyn::size(size(a, 2).div_ceil(2))).0,
        slice = a.slice_sized::<2, _>(1 - size(a, 2) % 2, Dyn::size(size(a, 2).div_ceil(2)), 2).sin(),
        narrow = a.narrow_sized::<1, _>(1, Dyn::size(size(a, 1) - 1)) * b.at::<0>(0).at::<0>(0),
        split = a.split_sized::<1, _, _>(Dyn::size(1), Dyn::size(size(a, 1) - 1)).1,
        heads = a.cat::<2, _>(b).split_heads::<Const<2>>().cumsum::<1>().merge_heads(),
        gather_rows = a.gather_rows(&indices(&[2, 3], size(a, 0))),
        gather = a.gather::<1, _>(&indices(&[size(a, 0), 5, size(a, 2)], size(a, 1))),
        scatter = a.scatter::<2, _>(&indices(&a.sizes(), size(a, 2)), b),
        scatter_add = a.scatter_add::<0, _>(&indices(&a.sizes(), size(a, 0)), b),
        scatter_max = a.scatter_max::<2, _>(&indices(&a.sizes(), size(a, 2)), b) * b.scatter_min_rows(&indices(&[size(a, 0)], size(a, 0)), a),
        index_add = a.index_add::<1, _>(&indices(&[5], size(a, 1)), b.index_select::<1, _>(&indices(&[5], size(a, 1)).flip::<0>())),
        max_norm = a.norm::<2>(f64::INFINITY) + b.norm::<2>(f64::NEG_INFINITY),
        pad_edge = a.pad_edge::<1, 2, 1>().pad_edge::<2, 0, 3>(),
        resize_nearest = a.upsample2d(Resampling::Nearest).resize2d::<Const<5>, Const<17>>(Resampling::Nearest),
        resize_bilinear = a.resize2d::<Const<7>, Const<4>>(Resampling::Bilinear) * b.resize2d::<Const<7>, Const<4>>(Resampling::BilinearCorners),
        resize_bicubic = a.resize2d::<Const<7>, Const<4>>(Resampling::Bicubic) * b.resize2d::<Const<7>, Const<4>>(Resampling::BicubicCorners),
        resize_antialiased = a.resize2d::<Const<7>, Const<2>>(Resampling::BilinearAntialiased) * b.resize2d::<Const<7>, Const<2>>(Resampling::BicubicAntialiased),
        one_hot = indices(&a.sizes()[..2], size(a, 2)).one_hot_sized(a.size::<2>()).cast::<T>() * a,
        cross_entropy = cross_entropy(a, &indices(&a.sizes()[..2], size(a, 2))),
        masked_attention = a.masked_attention(b, a, &indices(&[size(a, 1), size(a, 1)], 3).gt(0)),
        shared_keys = a.attention(&b.narrow::<0, One>(0), &b.at::<0>(0).cos()),
        adaptive_avg_pool = a.adaptive_avg_pool2d::<Const<3>, Const<2>>(),
        adaptive_max_pool = a.adaptive_max_pool1d::<Const<4>>(),
        ;
        2:
        std = a.cumsum::<1>().cumsum::<2>().std_over::<axes![1, 2]>(1),
        conv1d = a.conv1d(&b.narrow::<2, Const<2>>(0), Window::<2, 2, 3>),
        conv2d = a.conv2d(&filters(b), (Window::<1, 1>, Window::<2, 1, 2>)),
        grouped_conv2d = Tensor::stack::<0, _>([a, b]).cat::<1, _>(&Tensor::stack::<0, _>([b, a])).grouped_conv2d_sized(&filters(b), Window::<1>, Dyn::size(2)),
        max_pool = a.max_pool2d::<3, 2, 1>(),
        avg_pool = a.avg_pool2d::<2, 1, 1>(),
        pad_reflect = a.pad_reflect::<1, 1, 0>().pad_reflect::<2, 1, 1>().pad_reflect::<2, 2, 3>(),
        ceil_pools = a.max_pool(sizes![3, 3], Ceil(Window::<2, 1>)) * b.avg_pool(sizes![3, 3], Ceil(Window::<2, 1>)),
        uneven_pools = a.max_pool(sizes![2, 3], Padded::<2, 0, 1>) * b.avg_pool(sizes![2, 3], Padded::<2, 1, 0>),
        pool1d = a.max_pool1d::<2, 2, 0>() + b.avg_pool1d::<2, 2, 0>(),
        ;
    }
}
