//! Correct models compile as they are written: no `fit`, no `into_dyn` and no where-clause. `ui-tests` has their mistakes.

use shapewise::nn::{ConvTranspose2d, DownConv2d, EncoderBlock, Lstm, SameConv2d, UpConv2d};
use shapewise::prelude::*;
use shapewise::shape::{Ceil, Dyn, Half, Idx, Padded, SamePadding};
use shapewise::{AttentionOptions, Element, Resampling};

use crate::common::*;

dim!(Height, Width);

#[derive(Module)]
struct Vit {
    patches: Conv2d<1, 16, 4, 4>,
    class_token: Param<shape![1, 16]>,
    positions: Param<shape![10, 16]>,
    blocks: [EncoderBlock<Const<16>, Const<2>, Const<32>>; 2],
    head: Linear<16, 2>,
}

impl Vit {
    fn new(rng: &mut Rng) -> Self {
        Self {
            patches: Conv2d::new(rng),
            class_token: Param::new(Tensor::zeros()),
            positions: Param::new(Tensor::normal(rng) * 0.02),
            blocks: [EncoderBlock::new(0.0, rng), EncoderBlock::new(0.0, rng)],
            head: Linear::new(rng),
        }
    }

    fn forward(&self, images: &Tensor<shape![Batch, 1, 12, 12]>) -> Tensor<shape![Batch, 2]> {
        let patches = rearrange!("b d y x -> b (y x) d", &self.patches.forward(images));
        let token = self.class_token.tensor().expand_sized(sizes![images.size::<0>(), 1, 16]);
        let x = token.cat::<1, _>(&patches) + self.positions.tensor();
        self.head.forward(&self.blocks.iter().fold(x, |x, block| block.forward(&x)).at::<1>(0))
    }
}

#[test]
fn a_vision_transformer_learns_which_half_is_brighter() -> Result<()> {
    let rng = &mut Rng::new(0);
    let mut model = Vit::new(rng);
    let labels = Tensor::randint_sized(sizes![Batch::size(16)], 0, 2u32, rng);
    let signs = labels.cast::<f32>().reshape::<shape![Batch, 1, 1, 1]>() * 2. - 1.;
    let images = Tensor::<_>::normal_sized(sizes![Batch::size(16), 1, 12, 12], rng)
        + signs * Tensor::<shape![12]>::linspace(-1., 1.);
    let mut optimizer = Adam::new(0.01);
    for _ in 0..30 {
        let (_, grads) = value_and_grad(&model, |model| cross_entropy(&model.forward(&images), &labels));
        optimizer.step(&mut model, grads)?;
    }
    assert_eq!(model.forward(&images).argmax::<1>().to_vec()?, labels.to_vec()?);
    Ok(())
}

#[test]
fn an_lstm_from_chunks_is_the_layer() -> Result<()> {
    type State = Tensor<shape![Batch, 5]>;
    fn step(gates: &Linear<8, 20>, x: &Tensor<shape![Batch, 3]>, (h, c): (State, State)) -> (State, State) {
        let [i, f, g, o] = gates.forward(&x.cat::<1, _>(&h)).chunk::<1, 4>();
        let c = f.sigmoid() * c + i.sigmoid() * g.tanh();
        (o.sigmoid() * c.tanh(), c)
    }
    let rng = &mut Rng::new(0);
    let layer = Lstm::<Const<3>, Const<5>>::new(1, rng);
    let params: Vec<DynTensor> = layer.parameters().iter().map(|(_, param)| param.tensor()).collect();
    let (weight, bias) = (params[0].cat::<1, _>(&params[1]).typed()?, (&params[2] + &params[3]).typed()?);
    let gates = Dense::from_params(Param::new(weight), Some(Param::new(bias)));
    let x = Tensor::normal_sized(sizes![Batch::size(2), 4, 3], rng);
    let zeros = State::zeros_sized(sizes![Batch::size(2), 5]);
    let (h, _) = (0..4).fold((zeros.clone(), zeros), |state, at| step(&gates, &x.at::<1>(at), state));
    assert_values(&h, &values(&layer.forward(&x).at::<1>(3)));
    Ok(())
}

/// It compiles only if the tensor is of the shape `S`. The sizes must then be those too.
#[track_caller]
fn is<S: Shape>(x: Tensor<S, impl Element>) {
    x.into_dyn().typed::<S>().unwrap();
}

#[test]
fn constant_arithmetic_needs_no_shape_spelt_out() {
    let rng = &mut Rng::new(0);
    let batch = Batch::size(1);
    let x = Tensor::<_>::zeros_sized(sizes![batch, 32, 16, 16]);
    type X = shape![Batch, 32, 16, 16];
    let same = Conv2d::<32, 32, 3, 1, 1>::new(rng);
    is::<X>(&x + same.forward(&x));
    is::<X>(same.forward(&same.forward(&x).relu()) + &x);
    is::<X>(
        &x * Conv2d::<32, 32, 1>::new(rng).forward(&x.adaptive_avg_pool2d::<One, One>()).simplify().sigmoid(),
    );
    let strided = Conv2d::<32, 32, 3, 2, 1>::new(rng).forward(&x);
    is::<shape![Batch, 32, 8, 8]>((&strided + Conv2d::<32, 32, 1, 2>::new(rng).forward(&x)).simplify());
    is::<shape![Batch, 32, 4, 4]>(strided.max_pool2d::<2, 2, 0>().simplify());
    is::<X>(ConvTranspose2d::<32, 32, 3, 2, 1, 1>::new(rng).forward(&strided) + &x);
    is::<shape![Batch, 4]>(Linear::<8192, 4>::new(rng).forward(&x.flatten()));

    let [a, b] = [Tensor::<_>::zeros_sized(sizes![batch, 8]), Tensor::zeros_sized(sizes![batch, 8])];
    let b = b.slice::<1, 1, 8, 2>();
    is::<shape![Batch, 4]>(b.simplify());
    is::<shape![Batch, 12]>((a.cat::<1, _>(&b) + b.cat::<1, _>(&a)).simplify());
    is::<shape![Batch, 2]>(Linear::<12, 2>::new(rng).forward(&a.cat::<1, _>(&b)));
    is::<shape![Batch, 27]>(a.repeat::<1, 3>().pad_reflect::<1, 1, 2>().simplify());

    let sequence = Tensor::<_>::zeros_sized(sizes![batch, Seq::size(3), 384]);
    let keys = Tensor::zeros_sized(sizes![batch, 6, Seq::size(3), 64]);
    let queries = sequence.split_heads::<Const<6>>().simplify();
    is::<shape![Batch, 6, Seq, 64]>(queries.biased_attention(
        &keys,
        &keys,
        &Tensor::<shape![6, 1, 1]>::ones(),
        &AttentionOptions::new(),
    ));
}

#[test]
fn windows_are_counted_as_in_pytorch() {
    let x = Tensor::<shape![2, 11]>::zeros();
    let filters = Tensor::<shape![3, 2, 3]>::zeros();
    is::<shape![3, 7]>(x.conv1d(&filters, Window::<1, 0, 2>).simplify());
    is::<shape![3, 4]>(x.conv1d(&filters, Window::<3, 2, 2>).simplify());
    is::<shape![3, 5]>(x.conv1d(&filters, Padded::<2, 0, 1>).simplify());
    is::<shape![2, 5]>(x.avg_pool1d::<2, 2, 0>().simplify());
    is::<shape![2, 6]>(x.max_pool(sizes![2], Ceil(Window::<2>)).simplify());
    // A last window that would start in the padding is left out.
    is::<shape![2, 6]>(x.max_pool(sizes![2], Ceil(Window::<2, 1>)).simplify());
    is::<shape![2, 11]>(x.max_pool(sizes![4], SamePadding::<1>));
}

#[test]
fn named_and_generic_sizes_are_kept_halved_and_doubled() {
    type Maps<C, H, W> = Tensor<shape![Batch, C, H, W]>;
    fn named<const C: usize>(
        layers: &[Conv2d<C, C, 3, 1, 1>],
        x: &Maps<Const<C>, Height, Width>,
    ) -> Maps<Const<C>, Height, Width> {
        let y = layers.iter().fold(x.clone(), |x, layer| layer.forward(&x).relu().simplify());
        x + layers[0].forward(&layers[0].forward(&y))
    }
    fn hourglass<C: Dim, H: Dim, W: Dim>(x: &Maps<C, H, W>, rng: &mut Rng) -> Maps<C, H, W> {
        let small: Maps<C, Half<H>, Half<W>> = DownConv2d::<C, C>::new(rng).forward(x);
        let small = SameConv2d::<C, C, 2>::new(rng).forward(&small);
        x + UpConv2d::<C, C>::new(rng).forward(&small) + small.upsample2d(Resampling::Bilinear)
    }
    let rng = &mut Rng::new(0);
    let images =
        |height| Tensor::zeros_sized(sizes![Batch::size(1), 2, Height::size(height), Width::size(4)]);
    assert_eq!(*hourglass(&named(&[Conv2d::new(rng)], &images(6)), rng).sizes(), [1, 2, 6, 4]);
    assert_contains(
        &panic_message(|| hourglass(&images(5), rng)),
        &["Height is 5 in one and 6 in the other"],
    );
}

#[test]
fn respell_keeps_generic_sizes_and_checks_divisions() {
    fn regrouped<D: Dim>(x: &Tensor<shape![D]>) -> Tensor<shape![D]> {
        let [first, second] = x.chunk::<0, 2>();
        rearrange!("a b -> (b a)", &Tensor::stack::<0, _>([&first, &second])).respell()
    }
    assert_values(&regrouped(&Tensor::new([1., 2., 3., 4.])), &[1., 3., 2., 4.]);
    assert_values(&regrouped(&vector(&[1., 2., 3., 4.]).fit::<shape![Seq]>()), &[1., 3., 2., 4.]);
}

#[test]
fn sizes_have_arithmetic_with_numbers() {
    let width = Width::size(6);
    let hidden: Size<Prod<Width, Const<4>>> = width.times::<4>();
    let loose: [Size<Dyn>; 4] = [width + 1, width - 1, 2 * width, width * 3];
    let quarter: Size<Quot<Width, Dyn>> = width / 4;
    assert_eq!(
        [hidden.get(), width.plus::<1>().get(), width.over::<2>().get(), quarter.get()],
        [24, 7, 3, 1]
    );
    assert_eq!(loose.map(Size::get), [7, 5, 12, 18]);
}

#[test]
fn indices_that_know_their_axis_pick_like_any_others() -> Result<()> {
    dim!(Nodes, Edges);
    let gate = Tensor::new([[0.1f32, 0.7, 0.2], [0.5, 0.2, 0.3]]);
    let (shares, chosen) = gate.topk_idx::<1, Const<2>>();
    assert_eq!(chosen.to_vec()?.into_iter().map(Idx::get).collect::<Vec<_>>(), [1, 2, 0, 2]);
    assert_eq!(bits(&gate.gather::<1, _>(&chosen)), bits(&shares));
    assert_values(&gate.argmin_idx::<1>().one_hot::<Const<3>>(), &[1., 0., 0., 0., 1., 0.]);
    assert_values(&nll_loss(&gate, &gate.argmax_idx::<1>()), &[-0.6]);
    assert_values(&vector(&[5f32, 6., 7.]).gather_rows(&gate.argmax_idx::<1>()), &[6., 5.]);

    let nodes = Tensor::<_>::arange_sized(sizes![Nodes::size(3)]);
    let ends = |ids: Vec<i64>| {
        Tensor::<shape![Edges], _>::from_vec(ids, [4]).map(|ids| ids.to_idx_sized(nodes.size::<0>()))
    };
    let (from, to) = (ends(vec![2, 1, 0, 1])?, ends(vec![0, 0, 1, 1])?);
    assert_values(&nodes.scatter_max_rows(&to, nodes.gather_rows(&from)), &[2., 1., 2.]);
    assert_contains(&error_message(ends(vec![0, 3, 0, 0])?.eval()), &["3", "as_written.rs"]);
    Ok(())
}

#[test]
fn a_constant_is_inferred_from_the_one_that_it_meets() {
    fn positions<const N: usize>() -> Tensor<shape![{ N }]> {
        Tensor::arange()
    }
    let x = Tensor::<shape![2, 3]>::ones();
    assert_values(&(positions() * (&x + positions())), &[0., 2., 6., 0., 2., 6.]);
    is::<shape![2, 3]>(&x + Linear::<3, _>::new(&mut Rng::new(0)).forward(&x));
    is::<shape![2, 5]>(Linear::<_, 5>::new(&mut Rng::new(0)).forward(&x));
    assert_values(&x.matmul(&positions()), &[3., 3.]);
}
