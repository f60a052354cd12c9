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

fn read(number: &Number) -> f32 {
    number.tensor().item().unwrap()
}

/// Takes 1 from each parameter.
fn step(model: &mut impl Module) -> Result<()> {
    let (_, grads) = value_and_grad(model, |model| {
        model.parameters().iter().fold(Tensor::zeros(), |sum, (_, param)| sum + param.tensor().sum_all())
    });
    Sgd::new(1.).step(model, grads)
}

#[test]
fn clones_of_tied_parts_that_are_trained_or_loaded_alone_are_apart() -> Result<()> {
    let path = folder("clones_apart").join("weights");
    (number(7.),).save_weights(&path)?;
    let changes: [&dyn Fn(&mut (Number,)) -> Result<()>; 4] = [
        &step,
        &|trial| trial.load_weights(&path),
        &|trial| trial.parameters()[0].1.set(&Tensor::new(7.).into_dyn()),
        &|trial| {
            let (_, grads) = value_and_grad(trial, |trial| trial.0.tensor());
            trial.0.set(&(trial.0.tensor() - grads.get(&trial.0).unwrap()))
        },
    ];
    for (change, expected) in changes.into_iter().zip([0., 7., 7., 0.]) {
        let w = number(1.);
        let model = ((w.tie(),), (w,));
        let (mut snapshot, mut trial) = (model.0.clone(), model.1.clone());
        snapshot.set_frozen(true);
        change(&mut trial)?;
        let both = (snapshot, trial);
        assert_eq!(paths(&both).len(), 2);
        assert_eq!([&both.0.0, &both.1.0, &model.0.0].map(read), [1., expected, 1.]);
    }
    Ok(())
}

#[test]
fn a_clone_keeps_its_ties_after_any_order_of_clones() -> Result<()> {
    // Every sequence of three clones, each of one of the three parts or of the whole.
    for order in 0..64 {
        let w = number(1.);
        let model = (w.tie(), w.tie(), w);
        let (mut parts, mut wholes) = (Vec::new(), Vec::new());
        for choice in [order % 4, order / 4 % 4, order / 16] {
            match [&model.0, &model.1, &model.2].get(choice) {
                Some(&part) => parts.push(part.clone()),
                None => wholes.push(model.clone()),
            }
        }
        parts.iter_mut().try_for_each(step)?;
        wholes.iter_mut().try_for_each(|whole| step(whole).and_then(|()| step(whole)))?;
        assert!(parts.iter().all(|part| read(part) == 0.), "{order}");
        for whole in &wholes {
            assert_eq!(
                ([&whole.0, &whole.1, &whole.2].map(read), paths(whole).len()),
                ([-1.; 3], 1),
                "{order}"
            );
        }
        assert_eq!(read(&model.1), 1.);
    }
    Ok(())
}

#[test]
fn a_part_that_was_cloned_alone_takes_nobodys_place() -> Result<()> {
    let w = number(1.);
    let mut model = (w.tie(), w);
    let beside = (model.1.clone(), model.clone());
    assert_eq!(paths(&beside), ["0", "1.0"]);
    drop(beside);
    let unzipped: (Vec<_>, Vec<_>) = (0..2).map(|_| model.clone()).unzip();
    assert_eq!(paths(&unzipped), ["0.0", "0.1"]);
    assert_eq!(paths(&(unzipped.0[0].tie(), unzipped.1[0].tie())), ["0"]);
    drop(unzipped);

    // Without a model to go by, `set` does not guess.
    let (_last, mut copy) = (model.1.clone(), model.clone());
    assert_contains(
        &error_message(copy.0.set(&Tensor::new(3.))),
        &["alone and with its model", "`duplicate`"],
    );

    let old = model.1.clone();
    model.0.set(&Tensor::new(2.))?;
    let mut new = model.clone();
    new.1.set_frozen(true);
    assert_eq!((read(&old), read(&new.0), paths(&new).len(), new.0.is_frozen()), (1., 2., 1, true));
    Ok(())
}

#[test]
fn cloned_dropout_has_masks_of_its_own_and_resumes() -> Result<()> {
    let layers = || vec![Dropout::new(0.5, &mut Rng::new(0)); 4];
    let ones = Tensor::<shape![10000]>::ones();
    let masked = |layers: &[Dropout]| layers.iter().fold(ones.clone(), |x, layer| layer.forward(&x));
    let kept = |layers: &[Dropout]| values(&masked(layers).gt(0.).cast::<f32>().mean_all());
    let unbroken = layers();
    let nested = [unbroken.clone(), vec![unbroken[0].duplicate(); 2]].concat();
    assert_near("kept", &[kept(&unbroken), kept(&nested)].concat(), &[1. / 16., 1. / 64.], 0., 0.25);

    // Cloning leaves the original's masks alone, and after a checkpoint gives the clones that it would have given.
    let plain = layers();
    masked(&plain);
    let (path, mut resumed, mut optimizer) = (folder("cloned_dropout").join("run"), layers(), Sgd::new(0.));
    Checkpoint::save(&path, &unbroken, &optimizer, &Progress::new(Rng::new(0)))?;
    Checkpoint::open(&path)?.restore(&mut resumed, &mut optimizer)?;
    assert_eq!(bits(&masked(&resumed.clone())), bits(&masked(&unbroken.clone())));
    let [plain, unbroken, resumed] = [plain, unbroken, resumed].map(|layers| bits(&masked(&layers)));
    assert!(plain == unbroken && plain == resumed);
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
