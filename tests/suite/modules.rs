use std::marker::PhantomData;

use shapewise::prelude::*;

use crate::common::*;

fn paths(model: &(impl Module + ?Sized)) -> Vec<String> {
    model.parameters().into_iter().map(|(path, _)| path).collect()
}

type Number = Param<shape![]>;

fn number(value: f32) -> Number {
    Param::new(Tensor::new(value))
}

#[derive(Module)]
struct Unit;

#[derive(Module)]
struct Tuple(Number, #[module(skip)] &'static str, #[module(rename = "last")] Number);

#[derive(Module)]
enum Choice<M> {
    Nothing,
    Wrapped(M),
    Named {
        r#type: Number,
        #[module(skip)]
        note: u8,
    },
}

#[derive(Module)]
enum Tree<M> {
    Leaf(M),
    Branch(Vec<Tree<M>>),
}

#[derive(Module)]
struct List<M>(Option<Box<(M, List<M>)>>);

#[derive(Module)]
struct Everything<'a, M, D: Dim, const N: usize, Skipped>
where
    M: Send,
{
    array: [M; N],
    pair: (Option<Number>, Option<Number>),
    boxed: Vec<Box<dyn Module>>,
    #[module(rename = "model.norm")]
    visitor: Param<shape![D]>,
    size: Size<D>,
    marker: PhantomData<Skipped>,
    #[module(skip)]
    borrowed: &'a Skipped,
}

#[test]
fn the_derive_reaches_every_kind_of_field() {
    let tuple = Tuple(number(0.), "kept", number(0.));
    assert_eq!((paths(&tuple), tuple.1), (vec!["0".to_owned(), "last".to_owned()], "kept"));
    let named = Choice::<Unit>::Named { r#type: number(0.), note: 7 };
    assert!(matches!(named, Choice::Named { note: 7, .. }));
    let tree = Tree::Branch(vec![Tree::Leaf(number(0.)), Tree::Branch(vec![Tree::Leaf(number(0.))])]);
    let model = Everything {
        array: [Choice::Nothing, Choice::Wrapped(number(0.))],
        pair: (None, Some(number(0.))),
        boxed: vec![Box::new(Unit), Box::new(named), Box::new(tree)],
        visitor: Param::new(Tensor::<shape![3]>::ones()),
        size: Size::fixed(),
        marker: PhantomData,
        borrowed: &"no module",
    };
    assert_eq!(
        paths(&model as &dyn Module),
        ["array.1.0", "pair.1", "boxed.1.type", "boxed.2.0.0.0", "boxed.2.0.1.0.0.0", "model.norm"]
    );
    assert_eq!((model.parameter_count(), *model.borrowed), (8, "no module"));
}

#[test]
fn a_recursive_type_needs_no_bound() {
    assert_eq!(paths(&List(Some(Box::new((number(0.), List(None)))))), ["0.0"]);
}

#[test]
fn a_decoder_has_dotted_paths() {
    let all = paths(&Gpt::new(0.1, 0).decoder);
    assert_eq!(
        all[2..6],
        [
            "blocks.0.attn.qkv.weight",
            "blocks.0.attn.qkv.bias",
            "blocks.0.attn.out.weight",
            "blocks.0.attn.out.bias"
        ]
    );
    assert_eq!((all.len(), all[25].as_str()), (26, "norm.bias"));
}

#[test]
fn a_clone_has_the_same_weights_as_its_own() -> Result<()> {
    let original = Linear::<3, 2>::new(&mut Rng::new(0));
    let mut both = (original.clone(), original);
    assert_eq!((weights(&both.0), both.parameter_count()), (weights(&both.1), 16));
    let before = weights(&both.1);
    let (_, grads) = value_and_grad(&both, |(copy, _)| copy.forward(&Tensor::<shape![3]>::ones()).sum_all());
    Sgd::new(1.).step(&mut both, grads)?;
    assert!(weights(&both.0) != before && weights(&both.1) == before);
    Ok(())
}

#[test]
fn ties_survive_cloning_and_duplication() -> Result<()> {
    let w = number(1.);
    let model = (w.tie(), w.tie(), w);
    assert_eq!(paths(&model), ["0"]);
    let mut copies = [model.clone(), model.duplicate(), model.clone(), model.clone().clone()];
    for (value, copy) in (5..).zip(&mut copies) {
        copy.0.set(&Tensor::new(value as f32))?;
    }
    let seen = copies.each_ref().map(|copy| copy.2.tensor().item().unwrap());
    assert_eq!((seen, model.1.tensor().item()?, paths(&copies).len()), ([5., 6., 7., 8.], 1., 4));
    Ok(())
}

#[test]
fn a_tie_is_never_cut_in_silence() -> Result<()> {
    let w = number(1.);
    let mut model = (w.tie(), w);
    let _last = model.1.clone();
    assert_contains(&panic_message(|| paths(&model.clone())), &["untied", "`duplicate`"]);

    // A part that is gone, that came first, or that has other weights by now takes nobody's place.
    let first = model.0.clone();
    assert_eq!(paths(&(first, model.clone())).len(), 2);
    let old = model.1.clone();
    model.0.set(&Tensor::new(2.))?;
    let new = model.clone();
    assert_eq!((old.tensor().item()?, new.0.tensor().item()?, paths(&new).len()), (1., 2., 1));
    Ok(())
}

#[test]
fn a_parameter_keeps_its_sizes_and_its_device() -> Result<()> {
    let mut model = Linear::<3, 2>::new(&mut Rng::new(0));
    model.to_device(Device::reference())?;
    let (_, mut weight) = model.parameters().remove(0);
    assert_eq!(
        error_message(weight.set(&tensor(&[0.; 6], &[3, 2]))),
        "set: the parameter has the shape [2, 3], the value [3, 2]"
    );
    weight.set(&tensor(&[7.; 6], &[2, 3]))?;
    assert_eq!(
        (model.weight.tensor().to_vec()?, model.weight.tensor().device()),
        (vec![7.; 6], Device::reference())
    );
    let mixed = panic_message(|| model.forward(&Tensor::new([1., 2., 3.])));
    assert_eq!(
        mixed,
        "matmul: its inputs are on different devices, cpu and reference; move one with `to_device`"
    );
    Ok(())
}

#[test]
fn batch_norm_in_evaluation_has_gradients_through_its_running_statistics() -> Result<()> {
    let mut norm = BatchNorm::<Const<2>>::new().eps(0.0);
    norm.weight = Param::new(Tensor::new([3.0, -1.0]));
    norm.running_mean = Buffer::new(Tensor::new([1.0, 2.0]));
    norm.running_var = Buffer::new(Tensor::new([4.0, 16.0]));
    norm.set_training(false);
    let x = Tensor::new([[3.0f32, 6.0], [7.0, 14.0]]);
    assert_values(&norm.forward(&x), &[3.0, -1.0, 9.0, -3.0]);
    assert_values(&grad(&x, |x| norm.forward(x).sum_all()), &[1.5, -0.25, 1.5, -0.25]);

    let (_, grads) = value_and_grad(&norm, |norm| norm.forward(&x).sum_all());
    Sgd::new(1.0).step(&mut norm, grads)?;
    // Each channel's standardized values are 1 and 3.
    assert_values(&norm.weight.tensor(), &[-1.0, -5.0]);
    assert_values(&norm.bias.tensor(), &[-2.0, -2.0]);
    Ok(())
}
