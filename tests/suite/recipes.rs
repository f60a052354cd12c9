//! Several rules in one optimizer, Muon, users' rules in compiled steps, refused steps, and parameters in f64.

use std::cell::Cell;
use std::path::Path;
use std::sync::Mutex;

use shapewise::Trainable;
use shapewise::network::{Config, Registry};
use shapewise::prelude::*;

use crate::common::*;

type Weights<T> = Vec<Param<Any, T>>;

fn fixture() -> TensorFile {
    TensorFile::open(Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/fixtures/optimizers.safetensors"))
        .unwrap()
}

/// Three wide matrices, two tall ones, filters and a vector.
fn first_weights<T: Trainable>(device: Device) -> Weights<T> {
    let read = |at| fixture().get::<Any, f32>(&format!("first.{at}")).unwrap();
    (0..7).map(|at| Param::from(on(device, &read(at).cast::<T>()))).collect()
}

fn waves<T: Trainable>(weights: &Weights<T>, frequency: &Tensor<shape![]>) -> Tensor<shape![]> {
    let terms = weights.iter().map(|w| (w.tensor() * frequency.cast::<T>()).sin().sum_all());
    terms.reduce(|sum, term| sum + term).unwrap().cast()
}

fn flat<T: Trainable>(weights: &Weights<T>) -> Vec<f64> {
    weights.iter().flat_map(|w| values(&w.tensor())).collect()
}

/// Gives the gradients' norms.
fn train<T: Trainable>(
    weights: &mut Weights<T>,
    optimizer: &mut Optimizer<impl UpdateRule>,
    steps: u64,
    is_compiled: bool,
) -> Result<Vec<f64>> {
    let frequencies = (optimizer.steps() + 1..=steps).map(|step| Tensor::<shape![]>::full(step as f32));
    let mut norms = Vec::new();
    if is_compiled {
        let mut step = TrainStep::new(weights, optimizer, waves);
        for frequency in frequencies {
            step.call(frequency)?;
            norms.extend(values(&step.optimizer().gradient_norm().unwrap()));
        }
    } else {
        for frequency in frequencies {
            let (_, grads) = value_and_grad(&*weights, |weights| waves(weights, &frequency));
            optimizer.step(weights, grads)?;
            norms.extend(values(&optimizer.gradient_norm().unwrap()));
        }
    }
    Ok(norms)
}

fn beside_adamw(muon: Muon) -> AdamW {
    AdamW::new(0.01).group(ParamGroup::new(["*"]).matrices().optimizer(muon))
}

/// In the ordinary loop and compiled, which must give the same bits.
fn check<T: Trainable>(
    case: &str,
    optimizer: &Optimizer<impl UpdateRule + Clone>,
    tolerance: f64,
) -> Result<()> {
    let expected = |part: &str| values(&fixture().get::<Any, T>(&format!("{case}.{part}")).unwrap());
    for device in devices() {
        let mut both = Vec::new();
        for is_compiled in [false, true] {
            let mut weights = first_weights::<T>(device);
            let norms = train(&mut weights, &mut optimizer.clone(), 5, is_compiled)?;
            assert_near(case, &norms, &expected("norms"), 0.0, tolerance.max(1e-6));
            assert_near(case, &flat(&weights), &expected("weights"), tolerance, 0.0);
            both.push(flat(&weights));
        }
        assert_eq!(both[0], both[1], "{case} on {device}");
    }
    Ok(())
}

#[test]
fn muon_beside_adamw_follows_pytorch() -> Result<()> {
    check::<f32>("muon", &beside_adamw(Muon::new(0.02)).clip_norm(20.0), 1e-5)?;
    let plain =
        Muon::new(0.02).momentum(0.8).without_nesterov().iterations(3).weight_decay(0.0).match_adamw();
    check::<f32>("plain_muon", &beside_adamw(plain), 1e-5)?;
    check::<f32>("muon_in_bf16", &beside_adamw(Muon::new(0.02)), 5e-3)
}

#[test]
fn a_config_gives_a_group_its_own_optimizer() -> Result<()> {
    let text = r#"{"type": "adamw", "learning_rate": 0.01, "clip_norm": 20,
        "groups": [{"paths": ["*"], "matrices": true, "optimizer": {"type": "muon", "learning_rate": 0.02}}]}"#;
    let mut weights = first_weights::<f32>(Device::cpu());
    train(&mut weights, &mut Registry::standard().optimizer(&Config::from_json(text)?)?, 5, false)?;
    assert_near("weights", &flat(&weights), &values(&fixture().get::<Any, f32>("muon.weights")?), 1e-5, 0.0);
    Ok(())
}

#[derive(Clone)]
struct Adagrad;

impl UpdateRule for Adagrad {
    fn name(&self) -> &str {
        "adagrad"
    }

    fn initial_state(&self, sizes: &[usize]) -> Vec<(&'static str, DynTensor)> {
        vec![("sum", Tensor::zeros_sized(Sizes::any(sizes)))]
    }

    fn update(&self, step: &Step, w: &DynTensor, g: &DynTensor, state: &mut [DynTensor]) -> DynTensor {
        state[0] = &state[0] + g.square();
        w - g * step.learning_rate as f32 / (state[0].sqrt() + 2f32.powi(-30))
    }
}

#[test]
fn parameters_in_f64_follow_pytorch_to_its_last_digits() -> Result<()> {
    check::<f64>("muon_f64", &beside_adamw(Muon::new(0.02)).clip_norm(20.0), 1e-12)?;
    check::<f64>("rmsprop_f64", &RmsProp::new(0.01).centered().momentum(0.5), 1e-12)?;
    check::<f64>("adagrad_f64", &Optimizer::with_rule(Adagrad, 0.125), 1e-12)
}

#[test]
fn lbfgs_and_an_average_keep_the_digits_of_f64() -> Result<()> {
    let mut model = (Param::from(Tensor::new([-1.2f64, 1.0])), Param::new(Tensor::new(3f32)));
    let mut average = Ema::new(&model, 0.5);
    Lbfgs::new().max_iterations(200).tolerances(1e-13, 1e-30).step(&mut model, |(point, _)| {
        let (x, y) = (point.tensor().at::<0>(0), point.tensor().at::<0>(1));
        ((&x - 0.1).square() + (y - x.square()).square() * 100.0).cast()
    })?;
    assert_near("minimum", &values(&model.0.tensor()), &[0.1, 0.01], 1e-12, 0.0);
    average.update(&model)?;
    assert_near("average", &values(&average.model().0.tensor()), &[-0.55, 0.505], 1e-12, 0.0);
    Ok(())
}

#[test]
fn one_checkpoint_resumes_all_rules_bit_for_bit() -> Result<()> {
    fn resume<T: Trainable>(name: &str) -> Result<()> {
        let path = folder(name).join("run.safetensors");
        let new = || (first_weights::<T>(Device::cpu()), beside_adamw(Muon::new(0.02)));
        let ((mut whole, mut optimizer), (mut resumed, mut other)) = (new(), new());
        train(&mut whole, &mut optimizer, 2, true)?;
        Checkpoint::save(&path, &whole, &optimizer, &Progress::new(Rng::new(0)))?;
        train(&mut whole, &mut optimizer, 5, true)?;
        resumed.set_precision(Precision::BF16)?;
        Checkpoint::open(&path)?.restore(&mut resumed, &mut other)?;
        train(&mut resumed, &mut other, 5, false)?;
        assert_eq!(flat(&whole), flat(&resumed));

        // SGD names its state as Muon does.
        let sgd = ParamGroup::new(["*"]).matrices().optimizer(Sgd::new(0.02).momentum(0.9));
        let refused = Checkpoint::open(&path)?.restore(&mut resumed, &mut AdamW::new(0.01).group(sgd));
        assert_contains(&error_message(refused), &["[\"muon\"]", "[\"sgd\"]"]);
        Ok(())
    }
    resume::<f32>("rules_in_f32").and(resume::<f64>("rules_in_f64"))
}

#[test]
fn rules_that_do_not_suit_their_groups_are_refused() {
    let mut weights = first_weights::<f32>(Device::cpu());
    let before = flat(&weights);
    for is_compiled in [false, true] {
        let message = error_message(train(&mut weights, &mut Muon::new(0.02), 1, is_compiled));
        assert_contains(&message, &["`muon` cannot update `6` of the shape [7]", "matrices()"]);
    }
    let mut clipped = beside_adamw(Muon::new(0.02).clip_norm(1.0));
    assert_contains(
        &error_message(train(&mut weights, &mut clipped, 1, false)),
        &["`muon` has a schedule, clipping"],
    );
    let mut empty = AdamW::new(0.01).group(ParamGroup::new(["6"]).matrices());
    assert_contains(&error_message(train(&mut weights, &mut empty, 1, false)), &["`6` matches no parameter"]);
    assert_eq!(flat(&weights), before);
}

/// Its state is one tensor of zeros.
struct Rule<F>(F);

impl<F: Fn(&Step, &DynTensor, &DynTensor, &mut DynTensor) -> DynTensor> UpdateRule for Rule<F> {
    fn name(&self) -> &str {
        "rule"
    }

    fn initial_state(&self, sizes: &[usize]) -> Vec<(&'static str, DynTensor)> {
        vec![("state", Tensor::zeros_sized(Sizes::any(sizes)))]
    }

    fn update(&self, step: &Step, w: &DynTensor, g: &DynTensor, state: &mut [DynTensor]) -> DynTensor {
        self.0(step, w, g, &mut state[0])
    }
}

#[test]
fn a_users_rule_is_compiled_into_the_step_unless_it_cannot_be() -> Result<()> {
    type Update = fn(&Step, &DynTensor, &DynTensor, &mut DynTensor) -> DynTensor;
    let cases: [(&str, bool, Update); 7] = [
        ("numbers of each step", true, |step, w, g, mean| {
            *mean = &*mean * 0.9 + g * 0.1;
            w - &*mean * (step.learning_rate / (1.0 - 0.9f64.powi(step.count as i32))) as f32
        }),
        ("two graphs in turn", true, |step, w, g, slow| {
            if step.count % 3 > 0 {
                return w - g * 0.01;
            }
            *slow = (&*slow + w) * 0.5;
            slow.clone()
        }),
        ("the last weights as state", true, |_, w, g, last| {
            w * 1.5 - std::mem::replace(last, w.clone()) * 0.5 - g * 0.01
        }),
        ("noise", true, |step, w, _, _| {
            w + DynTensor::normal_sized(w.sizes(), &mut Rng::new(step.count)) * 0.01
        }),
        ("products", true, |step, w, g, state| {
            if w.sizes().len() != 2 {
                return w.clone();
            }
            *state = (g.matmul(&g.t()) / step.count as f32).matmul(g);
            w - state.tanh() * 0.01
        }),
        ("new data for each step", false, |step, w, g, _| {
            w - g * Tensor::new([0.01 / step.count as f32]).into_dyn()
        }),
        ("a value that is read late", false, |step, w, g, _| {
            w - g / if step.count < 9 { 100.0 } else { g.abs().max_all().item().unwrap() }
        }),
    ];
    for (name, is_compiled, update) in cases {
        let calls = Cell::new(0);
        let counted = |step: &Step, w: &DynTensor, g: &DynTensor, state: &mut DynTensor| {
            calls.set(calls.get() + 1);
            update(step, w, g, state)
        };
        let new = || Optimizer::with_rule(Rule(counted), 0.01).schedule(Schedule::cosine(40, 0.1));
        let [mut ordinary, mut compiled] = [(); 2].map(|()| first_weights::<f32>(Device::cpu()));
        train(&mut ordinary, &mut new(), 30, false)?;
        let mut optimizer = new();
        let mut step = TrainStep::new(&mut compiled, &mut optimizer, waves);
        for frequency in 1..30 {
            step.call(Tensor::new(frequency as f32))?;
        }
        calls.set(0);
        step.call(Tensor::new(30f32))?;
        // A compiled step asks once for each of the four shapes, after it has tried its other graph.
        assert_eq!(calls.get() < 7, is_compiled, "{name}: {} calls", calls.get());
        assert_near(name, &flat(&compiled), &flat(&ordinary), 0.0, 0.0);
    }
    Ok(())
}

#[test]
fn products_of_a_rule_are_batched_only_where_its_numbers_agree() -> Result<()> {
    let calls = Mutex::new(0.0);
    let rule = Rule(|_: &Step, _: &DynTensor, g: &DynTensor, _: &mut DynTensor| {
        *calls.lock().unwrap() += 1.0;
        let factor = f32::min(*calls.lock().unwrap(), 2.0);
        (g.matmul(&g.t()) * factor).matmul(g)
    });
    let mut weights = [1f32, 2., 3.].map(|x| Param::new(Tensor::new([[x, 0.], [0., 1.]])));
    let (_, grads) = value_and_grad(&weights, |[a, b, c]| {
        (a.tensor().square() + b.tensor().square() + c.tensor().square()).sum_all() / 2.0
    });
    Optimizer::with_rule(rule, 1.0).step(&mut weights, grads)?;
    for (weights, expected) in weights.iter().zip([[1., 0., 0., 1.], [16., 0., 0., 2.], [54., 0., 0., 2.]]) {
        assert_values(&weights.tensor(), &expected);
    }
    Ok(())
}

#[test]
fn muon_and_a_users_rule_take_few_launches_on_a_gpu() -> Result<()> {
    fn launches(mut optimizer: Optimizer<impl UpdateRule>) -> Result<usize> {
        let device: Device = "dry:h100+mixed".parse()?;
        let one = on(device, &vector(&[1f32]));
        let gpt2 = [[2304, 768], [768, 768], [3072, 768], [768, 3072]].repeat(12);
        let matrix =
            |sizes: &[usize; 2]| Param::new(&one + DynTensor::<f32>::arange_sized(Sizes::any(sizes)));
        let mut weights: Weights<f32> = gpt2.iter().map(matrix).collect();
        let mut step = TrainStep::new(&mut weights, &mut optimizer, waves);
        let frequency = on(device, &Tensor::new(1f32));
        step.call(&frequency).and(step.call(&frequency))?;
        let (outcome, profile) = Profile::record(|| step.call(&frequency));
        outcome.map(|_| profile.estimated_launches().len())
    }
    let adamw = launches(AdamW::new(0.01))?;
    let muon = launches(Muon::new(0.01))?;
    assert!(muon <= adamw + 150, "{muon} launches, and {adamw} for AdamW");
    assert!(launches(Optimizer::with_rule(Adagrad, 0.01))? <= adamw);
    Ok(())
}

#[derive(Module)]
struct Roots {
    sound: Param<shape![2]>,
    under_root: Param<shape![2]>,
    dropout: Dropout,
}

const LINE_OF_LOG: u32 = line!() + 3;

fn roots(model: &Roots, x: &Tensor<shape![2]>) -> Tensor<shape![]> {
    let logs = x.log();
    let roots = (model.under_root.tensor() * x).sqrt();
    (model.dropout.forward(&model.sound.tensor()) + roots * logs).sum_all()
}

#[test]
fn a_refused_step_names_the_parameter_and_on_request_the_op_and_its_line() -> Result<()> {
    let at = |line: u32| format!("recipes.rs:{line}:");
    let cases = [
        ([1., 1.], [-2., 2.], vec!["gave NaN at".to_owned()]),
        ([-1., 1.], [-2., 2.], vec!["`log` gave NaN at".to_owned(), at(LINE_OF_LOG)]),
        (
            [0., 1.],
            [2., 2.],
            vec!["gave an infinity in the gradient of the op at".to_owned(), at(LINE_OF_LOG + 1)],
        ),
        ([1., 1.], [f32::NAN, 2.], vec!["NaN is in the data or the weights".to_owned()]),
    ];
    for (first, x, origin) in cases {
        let mut afterwards = Vec::new();
        for (is_compiled, finds_op) in [(false, false), (false, true), (true, false), (true, true)] {
            let [sound, under_root] = [[1., 1.], first].map(|values| Param::new(Tensor::new(values)));
            let mut model = Roots { sound, under_root, dropout: Dropout::new(0.5, &mut Rng::new(0)) };
            let mut optimizer = if finds_op { Sgd::new(0.1).detect_anomaly() } else { Sgd::new(0.1) };
            let outcome = if is_compiled {
                TrainStep::new(&mut model, &mut optimizer, roots).call(Tensor::new(x)).map(drop)
            } else {
                let (_, grads) = value_and_grad(&model, |model| roots(model, &Tensor::new(x)));
                optimizer.step(&mut model, grads)
            };
            let message = error_message(outcome);
            assert_contains(&message, &["the gradient of `under_root` is NaN or infinite"]);
            assert_eq!(origin.iter().all(|part| message.contains(part)), finds_op, "{message}");
            assert!(optimizer.gradient_norm().is_none());
            afterwards.push(bits(&model.dropout.forward(&Tensor::<shape![64]>::ones())));
        }
        assert!(afterwards.iter().all(|masks| *masks == afterwards[0]));
    }
    Ok(())
}

#[test]
fn a_refused_step_names_the_op_inside_a_scan_and_the_line_of_a_hopeless_alignment() {
    fn message(loss: impl Fn(&Param<shape![]>) -> Tensor<shape![]>) -> String {
        let mut w = Param::new(Tensor::new(2f32));
        let (_, grads) = value_and_grad(&w, loss);
        error_message(Sgd::new(0.1).detect_anomaly().step(&mut w, grads))
    }
    // The logarithms are 0.7, -0.4 and NaN. The running maximum begins at a harmless infinity.
    let line = line!() + 3;
    let in_scan = message(|w| {
        let first = (w.tensor(), Tensor::new(f32::NEG_INFINITY));
        let ((x, most), ()) = scan(first, 5, |(x, most), _| ((x.log(), most.maximum(x)), ()));
        x * most
    });
    assert_contains(&in_scan, &["`log` gave NaN at", &format!("recipes.rs:{line}:")]);

    let line = line!() + 3;
    let of_ctc = message(|w| {
        let scores = (Tensor::<shape![1, 2, 3]>::ones() * w.tensor()).log_softmax::<2>();
        ctc_loss(&scores, &Tensor::new([[1u32, 1]]), &Tensor::new([2u32]), &Tensor::new([2u32]))
    });
    assert_contains(&of_ctc, &["gave an infinity", &format!("recipes.rs:{line}:")]);
}

#[test]
fn muon_takes_each_expert_as_a_matrix_of_its_own() -> Result<()> {
    let mut layer = MixtureOfExperts::<Const<4>, Const<6>, Const<3>>::new(1, &mut Rng::new(0)).clone();
    let apart = |layer: &dyn Module| -> Vec<DynTensor> {
        let stacks = layer.parameters().into_iter().filter(|(path, _)| path.starts_with("experts"));
        let split = |stack: DynTensor| {
            let rows = stack.sizes()[0] / 3;
            [0, 1, 2].map(|expert| stack.narrow_sized::<0, _>(expert * rows, Dyn::size(rows)))
        };
        stacks.flat_map(|(_, stack)| split(stack.tensor())).collect()
    };
    // Each expert's gradient is of another size.
    let loss = |matrices: Vec<DynTensor>| {
        (1u8..).zip(matrices).fold(Tensor::zeros(), |sum, (at, w)| sum + (w * f32::from(at)).sin().sum_all())
    };
    let mut singles: Vec<_> = apart(&layer).into_iter().map(Param::new).collect();
    let (_, grads) = value_and_grad(&singles, |singles| loss(singles.iter().map(Param::tensor).collect()));
    Muon::new(0.1).step(&mut singles, grads)?;
    let (_, grads) = value_and_grad(&layer, |layer| loss(apart(layer)));
    Muon::new(0.1).step(&mut layer, grads)?;
    for (got, expected) in apart(&layer).iter().zip(&singles) {
        assert_near("an expert", &values(got), &values(&expected.tensor()), 1e-5, 0.0);
    }
    Ok(())
}

#[test]
fn all_rates_scale_together_and_a_checkpoint_keeps_them() -> Result<()> {
    let path = folder("scaled_rates").join("run");
    // The group's own settings count, though they come first.
    let group = ParamGroup::new(["1"]).learning_rate(8.0).optimizer(Sgd::new(100.0));
    let [mut first, mut resumed] = [(); 2].map(|()| Sgd::new(4.0).group(group.clone()));
    let mut weights = [0f32; 2].map(|value| Param::new(Tensor::new(value)));
    first.scale_learning_rates(0.5);
    first.scale_learning_rates(0.5);
    Checkpoint::save(&path, &weights, &first, &Progress::new(Rng::new(0)))?;
    Checkpoint::open(&path)?.restore(&mut weights, &mut resumed)?;
    let (_, grads) = value_and_grad(&weights, |[a, b]| a.tensor() + b.tensor());
    resumed.step(&mut weights, grads)?;
    assert_eq!(weights.map(|w| w.tensor().item().unwrap()), [-1.0, -2.0]);
    Ok(())
}
