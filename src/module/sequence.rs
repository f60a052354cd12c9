//! A tuple of layers as a layer. Each must take what the one before it gives, or the call does not compile.

use super::Forward;
use crate::tensor::tensors::for_each_tuple;

macro_rules! sequence {
    (@ $all:tt [$($bounds:tt)*] $input:ty; $layer:ident $($rest:ident)*) => {
        sequence!(@ $all [$($bounds)* $layer: Forward<$input>,] <$layer as Forward<$input>>::Output; $($rest)*);
    };
    (@ [$($position:tt $layer:ident)*] [$($bounds:tt)*] $output:ty;) => {
        impl<Input, $($layer),*> Forward<Input> for ($($layer,)*)
        where
            $($bounds)*
        {
            type Output = $output;

            #[track_caller]
            fn forward(&self, x: &Input) -> Self::Output {
                sequence!(@run self x; $($position)*)
            }
        }
    };
    (@run $layers:ident $x:ident; $last:tt) => { $layers.$last.forward($x) };
    (@run $layers:ident $x:ident; $first:tt $($rest:tt)+) => {{
        let x = &$layers.$first.forward($x);
        sequence!(@run $layers x; $($rest)+)
    }};
    ($($position:tt $layer:ident)*) => {
        sequence!(@ [$($position $layer)*] [] Input; $($layer)*);
    };
}
for_each_tuple!(sequence);
