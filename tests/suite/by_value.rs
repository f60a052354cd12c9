//! Right shapes that are spelt as formulas, which must compile as they stand.

use shapewise::nn::{Bidirectional, ConvTranspose1d, Lstm};
use shapewise::prelude::*;
use shapewise::shape::{Dyn, HeadCount};

use crate::common::*;

dim!(Batch, Seq, Width, Heads, KeyHeads, HeadWidth, Height);

fn ones<S: Shape>(sizes: Sizes<S>) -> Tensor<S> {
    Tensor::ones_sized(sizes)
}

fn batch() -> Size<Batch> {
    Batch::size(2)
}

#[test]
fn layers_products_and_losses_take_a_formula_for_its_value() {
    fn check<B: Dim>(x: &Tensor<shape![B, 32]>, rng: &mut Rng) {
        let [half, _] = x.chunk::<-1, 2>();
        let batch = x.size::<0>();
        let _: Tensor<shape![B, 4]> = Linear::<16, 4>::new(rng).forward(&half);
        let _: Tensor<shape![B, 4]> = Linear::<48, 4>::new(rng).forward(&x.cat::<1, _>(&half));
        let product: Tensor<shape![B, 3]> = half.matmul(&Tensor::<shape![16, 3]>::ones());
        assert_values(&product, &[16.; 6]);
        assert_values(&einsum!("bi,i->b", &half, &Tensor::<shape![16]>::ones()), &[16.; 2]);
        assert_values(&mse_loss(&half, &Tensor::zeros_sized(sizes![batch, 16])), &[1.]);
        assert_values(&LayerNorm::<Const<16>>::new().forward(&half), &[0.; 32]);
        assert_values(&half.gather_rows(&ones(sizes![1]).cast::<u32>()), &[1.; 16]);
        assert_values(&half.t().gather_rows(&ones(sizes![16]).argmax_idx::<0>()), &[1.; 2]);
        assert_eq!(*half.cat::<0, _>(&Tensor::<shape![1, 16]>::ones()).sizes(), [3, 16]);
    }
    check(&ones(sizes![batch(), 32]), &mut Rng::new(0));
}

#[test]
fn the_table_has_the_sizes_of_current_models() {
    let tokens = ones(sizes![batch(), 1, 4]).cat::<1, _>(&ones(sizes![batch(), 1369, 4]));
    let _: Tensor<shape![Batch, 1370, 4]> = tokens + Tensor::<shape![1370, 4]>::ones();
    let [gate, up] = ones(sizes![batch(), 2730]).chunk::<-1, 2>();
    assert_eq!(*Linear::<1365, 3>::new(&mut Rng::new(0)).forward(&(gate.silu() * up)).sizes(), [2, 3]);
    let _: Tensor<shape![4096]> = Tensor::<shape![4095]>::ones().pad::<0, 0, 1>(0.).simplify();
    let _: Tensor<shape![16376]> = Tensor::<shape![16384]>::ones().slice::<0, 8, 16384, 1>().simplify();
    let _: Tensor<shape![65472]> = Tensor::<shape![65536]>::ones().slice::<0, 64, 65536, 1>().simplify();
}

#[test]
fn flatten_works_out_its_size() {
    fn cnn<B: Dim>(x: &Tensor<shape![B, 1, 28, 28]>, rng: &mut Rng) -> Tensor<shape![B, 5408]> {
        Conv2d::<1, 32, 3>::new(rng).forward(x).max_pool2d::<2, 2, 0>().flatten()
    }
    fn pooled<B: Dim, C: Dim>(head: &Dense<C, One>, x: &Tensor<shape![B, C, 1, 1]>) -> Tensor<shape![B, 1]> {
        head.forward(&x.flatten())
    }
    let rng = &mut Rng::new(0);
    assert_eq!(*cnn(&ones(sizes![batch(), 1, 28, 28]), rng).sizes(), [2, 5408]);
    assert_eq!(*pooled(&Dense::new(rng), &ones(sizes![batch(), 7, 1, 1])).sizes(), [2, 1]);
    let named = ones(sizes![batch(), 3, Height::size(5), Width::size(4)]).flatten();
    let _: &Tensor<shape![Batch, Prod<Prod<Const<3>, Height>, Width>]> = &named;
    assert_eq!(*named.sizes(), [2, 60]);
    assert_eq!(*DynTensor::<f32>::ones_sized(Sizes::any([2, 3, 4])).flatten().sizes(), [2, 12]);
}

#[test]
fn a_product_beyond_the_table_meets_its_constant() {
    let flat = ones(sizes![batch(), 20, 53, 53]).flatten();
    assert_eq!(*Linear::<56180, 2>::new(&mut Rng::new(0)).forward(&flat).sizes(), [2, 2]);
    assert_values(&flat.matmul(&Tensor::<shape![56180]>::ones()), &[56180.; 2]);
    let _: Tensor<shape![Batch, 56180]> = flat.into();
}

#[test]
fn merge_heads_takes_any_width() {
    fn round_trip<P: Shape, T: Dim, D: Dim, H: Dim>(
        x: &Tensor<shape![..P, T, D]>,
    ) -> Tensor<shape![..P, T, D]> {
        x.split_heads::<H>().merge_heads()
    }
    fn merged<H: Dim, T: Dim, E: Dim>(x: &Tensor<shape![H, T, E]>) -> Tensor<shape![T, Prod<H, E>]> {
        x.merge_heads()
    }
    let x = Tensor::<shape![8]>::arange();
    assert_values(
        &round_trip::<_, _, _, Const<2>>(&x.reshape::<shape![2, 4]>()),
        &[0., 1., 2., 3., 4., 5., 6., 7.],
    );
    assert_values(&merged(&x.reshape::<shape![2, 2, 2]>()), &[0., 1., 4., 5., 2., 3., 6., 7.]);
    // The width is a quotient by other heads than those that are merged.
    let keys = Tensor::<shape![3, 16]>::ones().split_heads::<Const<2>>();
    let queries = Tensor::<shape![3, 32]>::ones().split_heads::<Const<4>>();
    let _: Tensor<shape![3, 32]> = queries.attention(&keys, &keys).merge_heads().into();
}

/// Llama's attention, with no cast.
#[derive(Module)]
struct Attention<D: Dim, H: Dim, K: Dim, E: Dim> {
    query: Dense<D, Prod<H, E>>,
    key: Dense<D, Prod<K, E>>,
    value: Dense<D, Prod<K, E>>,
    out: Dense<Prod<H, E>, D>,
    norm: RmsNorm<E>,
    heads: (Size<H>, Size<K>),
}

impl<D: Dim, H: Dim + HeadCount, K: Dim, E: Dim> Attention<D, H, K, E> {
    fn of(layer: &GroupedQueryAttention<D, H, K, E>, heads: (Size<H>, Size<K>), width: Size<E>) -> Self {
        let GroupedQueryAttention { query, key, value, out, .. } = layer.clone();
        Self { query, key, value, out, norm: RmsNorm::new_sized(width), heads }
    }

    fn forward<P: Shape, T: Dim>(
        &self,
        x: &Tensor<shape![..P, T, D]>,
        rope: &Rotation<E>,
    ) -> Tensor<shape![..P, T, D]> {
        let q = rope.forward(&self.query.forward(x).split_heads_sized(self.heads.0));
        let k = rope.forward(&self.key.forward(x).split_heads_sized(self.heads.1));
        let v = self.value.forward(x).split_heads_sized(self.heads.1);
        assert_eq!(self.norm.forward(&q).sizes(), q.sizes());
        self.out.forward(&q.causal_attention(&k, &v).merge_heads())
    }
}

#[test]
fn attention_with_its_sizes_from_a_config_needs_no_cast() {
    let rng = &mut Rng::new(0);
    let (width, heads, key_heads, head_width) =
        (Width::size(10), Heads::size(4), KeyHeads::size(2), HeadWidth::size(6));
    let layer = GroupedQueryAttention::new_sized(width, heads, key_heads, head_width, rng);
    let x = Tensor::normal_sized(sizes![batch(), Seq::size(5), width], rng);
    let rope = Rotary::new_sized(head_width, 100.0, Pairing::HalfSplit).at(0, 5);

    // By hand, in named dims, and with the keys repeated.
    let frequencies = (Tensor::<_>::arange_sized(sizes![head_width / 2]) * (-100f32.ln() / 3.)).exp();
    let angles = Tensor::<_>::arange_sized(sizes![x.size::<1>()]).unsqueeze::<1>() * frequencies;
    let (cos, sin) = (angles.cos(), angles.sin());
    let [a, b] = layer.query.forward(&x).split_heads_sized(heads).chunk::<-1, 2>();
    let q = (&a * &cos - &b * &sin).cat::<-1, _>(&(&a * &sin + &b * &cos));
    let [a, b] = layer.key.forward(&x).split_heads_sized(key_heads).chunk::<-1, 2>();
    let k = (&a * &cos - &b * &sin).cat::<-1, _>(&(&a * &sin + &b * &cos));
    let v = layer.value.forward(&x).split_heads_sized(key_heads) * ones(sizes![head_width]);
    let k = k.repeat_interleave::<1, 2>().rename::<1, Heads>();
    let v = v.repeat_interleave::<1, 2>().rename::<1, Heads>();
    let powers = (q.matmul(&k.t()) / 6f32.sqrt()).exp().tril(0);
    let by_head = (&powers / powers.sum_keep::<-1>()).matmul(&v);
    let expected = values(&layer.out.forward(&rearrange!("b h t e -> b t (h e)", &by_head)));

    assert_values(&Attention::of(&layer, (heads, key_heads), head_width).forward(&x, &rope), &expected);
    assert_values(&layer.forward_cached(&x, Some(&rope), None), &expected);
    let mut cache = KvCache::new(8);
    assert_values(&layer.forward_cached(&x, Some(&rope), Some(&mut cache)), &expected);
}

#[test]
fn fused_projections_of_a_generic_width_come_apart() {
    fn check<D: Dim>(width: Size<D>, rng: &mut Rng) {
        let (x, down) = (ones(sizes![3, width]), Dense::new_sized(width, Size::<One>::fixed(), rng));
        let [gate, _] = Dense::new_sized(width, width + width, rng).forward(&x).chunk::<-1, 2>();
        let [up, ..] = Dense::new_sized(width, width.times::<3>(), rng).forward(&x).chunk::<-1, 3>();
        let [q, ..] =
            Dense::new_sized(width, Size::<Const<3>>::fixed() * width, rng).forward(&x).chunk::<-1, 3>();
        let merged = rearrange!("h t e -> t (h e)", &x.split_heads::<Const<2>>());
        let outputs = [down.forward(&gate), down.forward(&up), down.forward(&q), down.forward(&merged)];
        assert!(outputs.iter().all(|y| *y.sizes() == [3, 1]));
    }
    check(Width::size(4), &mut Rng::new(0));
}

#[test]
fn a_constant_may_stand_on_either_side_of_a_name() {
    let (rng, seq, width) = (&mut Rng::new(0), Seq::size(3), Width::size(2));
    let tokens = ones(sizes![1, width]).cat::<0, _>(&ones(sizes![seq, width]));
    assert_values(&(tokens + ones(sizes![seq.plus::<1>(), width])), &[2.; 8]);
    let both_ways =
        Lstm::<_, _, Bidirectional>::new_sized(width, width, 1, rng).forward(&ones(sizes![seq, width]));
    assert_eq!(*Dense::new_sized(width.times::<2>(), width, rng).forward(&both_ways).sizes(), [3, 2]);
}

#[test]
fn constant_arithmetic_around_a_name_is_worked_out() {
    let (rng, seq) = (&mut Rng::new(0), Seq::size(28));
    let x = ones(sizes![batch(), 2, seq]);
    let causal = Conv1d::<2, 2, 4>::new(rng).forward(&x.pad::<-1, 3, 0>(0.));
    assert_eq!(*(causal + &x).sizes(), [2, 2, 28]);
    let pooled = x.max_pool1d::<2, 2, 0>().max_pool1d::<2, 2, 0>();
    let restored = ConvTranspose1d::<2, 2, 4, 4>::new(rng).forward(&pooled);
    assert_eq!(*restored.cat::<1, _>(&x).sizes(), [2, 4, 28]);

    let images = ones(sizes![batch(), 56, 56, 3]);
    let windows = rearrange!("b (h y) (w x) c -> (b h w) (y x) c", &images, y = 7, x = 7);
    let merged = rearrange!("(b h w) (y x) c -> b (h y) (w x) c", &windows, h = 8, w = 8, y = 7);
    assert_values(&(merged - &images).abs().sum_all(), &[0.]);
    let tiles = rearrange!("b c (n t) -> b c n t", &x, t = 7);
    let _: Tensor<shape![Batch, 2, Seq]> = rearrange!("b c n t -> b c (n t)", &tiles).into();
}

#[test]
fn rope_by_hand_and_heads_of_a_derived_width_need_no_cast() {
    let (rng, width, heads, key_heads) =
        (&mut Rng::new(0), Width::size(8), Heads::size(2), KeyHeads::size(1));
    let x = ones(sizes![Seq::size(3), width]);
    let q = x.split_heads_sized(heads);
    let k =
        Dense::new_sized(width, key_heads * (width / heads), rng).forward(&x).split_heads_sized(key_heads);
    let half = ones(sizes![q.size::<-1>() / 2]);
    let both = half.cat::<0, _>(&half);
    let [a, b] = k.chunk::<-1, 2>();
    let k = &k * &both + (-b * &half).cat::<-1, _>(&a) * &both;
    let y = (q * &both).attention(&k, &k).merge_heads();
    assert_eq!(*Dense::new_sized(width, width, rng).forward(&y).sizes(), [3, 8]);
}

#[test]
fn a_layer_takes_its_factors_in_either_order() {
    fn check<H: Dim + HeadCount, K: Dim, E: Dim>(heads: Size<H>, key_heads: Size<K>, width: Size<E>) {
        let q = ones(sizes![3, width * heads]).split_heads_sized(heads);
        let k = ones(sizes![3, width * key_heads]).split_heads_sized(key_heads);
        let out = Dense::new_sized(width * heads, width, &mut Rng::new(0));
        assert_eq!(*out.forward(&q.attention(&k, &k).merge_heads()).sizes(), [3, 5]);
        assert_eq!(*out.forward(&ones(sizes![heads * width])).sizes(), [5]);
    }
    check(Heads::size(4), KeyHeads::size(2), HeadWidth::size(5));
}

#[test]
fn a_flattened_size_that_cannot_be_worked_out_reaches_its_layer() {
    fn any_channels<const C: usize, const FEATURES: usize>(
        x: &Tensor<shape![2, { C }, 4, 4]>,
    ) -> Tensor<shape![2, 3]> {
        Linear::<FEATURES, 3>::new(&mut Rng::new(0)).forward(&x.flatten())
    }
    assert_eq!(*any_channels::<5, 80>(&Tensor::ones()).sizes(), [2, 3]);
    let rng = &mut Rng::new(0);
    let sound = Conv1d::<1, 2, 9, 9>::new(rng).forward(&ones(sizes![batch(), 1, 22050]));
    assert_eq!(*Linear::<4900, 3>::new(rng).forward(&sound.flatten()).sizes(), [2, 3]);
    let _: Tensor<shape![Batch, 4900]> = sound.flatten().into();
}

#[test]
fn heads_that_left_a_remainder_do_not_merge_to_their_dividend() {
    let uneven = ones(sizes![2, 3, Size::<Const<11>>::fixed().over::<2>()]);
    assert_contains(&panic_message(|| uneven.merge_heads()), &["merge_heads", "must be 11"]);
}

#[test]
fn mambas_layers_take_chunks() {
    let [x, steps] = ones(sizes![batch(), Seq::size(3), 8]).chunk::<-1, 2>();
    let [b, c] = ones(sizes![batch(), Seq::size(3), 4]).chunk::<-1, 2>();
    let x = CausalConv1d::<Const<4>, Const<2>>::new(&mut Rng::new(0)).forward_cached(&x, &mut None);
    let y = SelectiveScan::<Const<4>, Const<2>>::new().forward_cached(&x, &steps, [&b, &c], &mut None);
    assert_eq!(*y.sizes(), [2, 3, 4]);
}

#[test]
fn into_returns_formulas_as_their_values() {
    fn joined<P: Shape>(a: &Tensor<shape![..P, 2]>, b: &Tensor<shape![..P, 1]>) -> Tensor<shape![..P, 3]> {
        a.cat::<-1, _>(b).into()
    }
    fn halved<B: Dim, W: Dim>(x: &Tensor<shape![B, 8, 6, W]>) -> Tensor<shape![B, 4, 3, W]> {
        x.slice::<1, 0, 8, 2>().slice::<2, 0, 3, 1>().into()
    }
    assert_values(&joined(&Tensor::new([1., 2.]), &Tensor::new([3.])), &[1., 2., 3.]);
    assert_eq!(*halved(&ones(sizes![batch(), 8, 6, Width::size(5)])).sizes(), [2, 4, 3, 5]);
    let conv = Conv1d::<1, 1, 3, 1, 1>::new(&mut Rng::new(0));
    let _: Tensor<shape![1, Seq]> = conv.forward(&ones(sizes![1, Seq::size(5)])).into();
}

#[test]
fn macros_take_a_named_constant_in_braces() {
    const SIDE: usize = 2;
    let parts: Tensor<shape![3, { SIDE }]> =
        rearrange!("(y i) -> y i", &Tensor::<shape![6]>::arange(), i = { SIDE }).into();
    assert_values(&parts.at::<1>(1), &[1., 3., 5.]);
    let sizes: Sizes<shape![Batch, { SIDE }, 4]> = sizes![batch(), { SIDE }, { 2 * SIDE }];
    let (first, second) = (ones(sizes), ones(sizes));
    assert_eq!(
        [*first.sizes().first_chunk().unwrap(), *second.sizes().first_chunk().unwrap()],
        [[2, 2, 4]; 2]
    );
}

#[test]
fn sizes_refuse_more_axes_than_numpy_has() {
    assert_eq!(Sizes::any([1; 64]).len(), 64);
    assert_contains(&error_message(Sizes::<Any>::new([1; 65])), &["65 axes", "limit is 64"]);
}

#[test]
fn a_quotient_by_a_number_is_checked_when_it_meets_a_chunk() {
    let width = Width::size(6);
    let [half, _] = ones(sizes![width]).chunk::<0, 2>();
    assert_values(&(&half + ones(sizes![width / 2])), &[2.; 3]);
    assert_contains(
        &panic_message(|| &half + ones(sizes![width / 3])),
        &["3 does not broadcast with one of 2"],
    );
}

#[test]
fn rename_changes_one_axis_and_checks_it() {
    let x = ones(sizes![batch(), Seq::size(3), 4]);
    let renamed: Tensor<shape![Batch, Height, 4]> = x.rename::<1, Height>();
    let _: Tensor<shape![Batch, 3, Dyn]> = renamed.rename::<-2, Const<3>>().rename::<2, Dyn>();
    assert_contains(&panic_message(|| x.rename::<1, Const<4>>()), &["rename", "size 3, not 4"]);
    assert_contains(&panic_message(|| x.rename::<1, Batch>()), &["rename", "Batch"]);
    assert_contains(
        &panic_message(|| x.clone().into_dyn().rename::<1, Const<4>>()),
        &["rename", "size 3, not 4"],
    );
}

#[test]
fn a_question_mark_converts_an_io_error() {
    let read = || -> Result<Vec<u8>> { Ok(std::fs::read(folder("no_such_file").join("absent"))?) };
    let Err(Error::Io { cause, .. }) = read() else { panic!("it is another error") };
    assert_eq!(cause.kind(), std::io::ErrorKind::NotFound);
    assert_eq!(error_message(read()), format!("cannot read or write: {cause}"));
}
