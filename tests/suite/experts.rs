//! Training mixtures of experts, against `tests/fixtures/make_experts.py` and the definitions of the grouped matmuls, and `topk`.

use shapewise::io::TensorFile;
use shapewise::models::decoder::CausalLm;
use shapewise::models::{ModelFiles, Tokens};
use shapewise::prelude::*;
use shapewise::train::TrainStep;
use shapewise::{Profile, per_example_grads};

use crate::common::*;

type Mixture = MixtureOfExperts<Dyn, Dyn, Dyn>;

fn expected() -> TensorFile {
    TensorFile::open(fixture_file("../experts.safetensors")).unwrap()
}

#[track_caller]
fn assert_expected<S: Shape>(got: &Tensor<S>, name: &str) {
    let wanted = expected().get::<Any, f64>(name).unwrap().to_vec().unwrap();
    assert_near(&format!("{name} on {}", got.device()), &values(got), &wanted, 1e-5, 1e-5);
}

fn mixture([width, intermediate_size, experts]: [usize; 3], device: Device) -> Mixture {
    let [width, intermediate_size, experts] = [width, intermediate_size, experts].map(Dyn::size);
    let mut layer = Mixture::new_sized(width, intermediate_size, experts, 2, &mut Rng::new(0)).normalized();
    layer.to_device(device).unwrap();
    layer
}

fn loss<S: Shape>(layer: &Mixture, x: &Tensor<S>) -> Tensor<shape![]> {
    let (y, routing) = Routing::record(|| layer.forward(&x.clone().into_dyn()));
    y.sin().sum_all() + routing.balance_loss()
}

/// The result, the input's gradient, and those of the parameters that train.
fn passes(layer: &Mixture, x: &DynTensor) -> Vec<DynTensor> {
    let x = on(layer.device(), x);
    let (_, grads) = value_and_grad(layer, |layer| loss(layer, &x));
    let mut tensors = vec![layer.forward(&x), grad(&x, |x| loss(layer, x))];
    tensors.extend(layer.parameters().iter().filter_map(|(_, param)| grads.get(param)));
    eval(&tensors[..]).unwrap();
    tensors
}

#[track_caller]
fn assert_all_near(name: &str, got: &[DynTensor], expected: &[Vec<f64>]) {
    assert_eq!(got.len(), expected.len());
    for (at, (got, expected)) in got.iter().zip(expected).enumerate() {
        let error = relative_error(&values(got), expected);
        assert!(error < 1e-5, "{name}: tensor {at} on {} is off by {error}", got.device());
    }
}

#[test]
fn a_layer_has_the_result_the_balance_loss_and_the_gradients_of_transformers() -> Result<()> {
    let file = expected();
    for device in devices() {
        let layer = mixture([10, 7, 6], device);
        for (path, mut param) in layer.parameters() {
            param.set(&file.get::<Any, f32>(&path)?)?;
        }
        let x = on(device, &file.get::<Any, f32>("x")?);
        let (y, routing) = Routing::record(|| layer.forward(&x));
        assert_expected(&y, "y");
        assert_expected(&routing.logits()[0], "logits");
        assert_expected(&routing.balance_loss(), "balance");
        let gradients = &passes(&layer, &x)[1..];
        assert_expected(&gradients[0], "d_x");
        assert_eq!(gradients.len(), 5);
        for ((path, _), gradient) in layer.parameters().iter().zip(&gradients[1..]) {
            assert_expected(gradient, &format!("d_{path}"));
        }
    }
    Ok(())
}

fn qwen() -> Result<CausalLm> {
    CausalLm::load(&ModelFiles::open(fixture_file("../decoders/qwen3_moe"))?, Precision::F32)
}

#[test]
fn a_whole_model_has_the_balance_loss_of_transformers_with_and_without_padding() -> Result<()> {
    let (model, file) = (qwen()?, expected());
    let tokens: Tokens = file.get("tokens")?;
    let parameters = model.parameters();
    let (_, router) = parameters.iter().find(|(path, _)| path == "model.layers.0.mlp.gate.weight").unwrap();
    for (name, mask) in [("model", None), ("masked", Some(file.get::<Any, bool>("mask")?))] {
        let (balance, grads) = value_and_grad(&model, |model| {
            let (_, routing) = Routing::record(|| model.forward(&tokens));
            assert_eq!(routing.layers().len(), 2);
            match &mask {
                Some(mask) => routing.masked(mask).balance_loss(),
                None => routing.balance_loss(),
            }
        });
        assert_expected(&balance, &format!("{name}.balance"));
        assert_expected(&grads.get(router).unwrap(), &format!("{name}.d_router"));
    }
    Ok(())
}

#[test]
fn the_kernels_give_what_the_definitions_do() -> Result<()> {
    // Groups of one row, of none, of several tiles and passes; a long depth; several tiles across; sizes of 1; frozen weights.
    let cases = [
        (3, [9, 5, 7], Precision::F32),
        (700, [7, 5, 3], Precision::F32),
        (9, [530, 3, 3], Precision::F32),
        (30, [20, 300, 3], Precision::F32),
        (12, [1, 1, 2], Precision::F32),
        (14, [33, 70, 5], Precision::BF16),
        (14, [33, 70, 5], Precision::F16),
        (14, [32, 96, 5], Precision::Q8),
    ];
    for (tokens, sizes, precision) in cases {
        let x = normal(&[tokens, sizes[0]], &mut Rng::new(1));
        let run = |device| {
            let mut layer = mixture(sizes, device);
            layer.set_precision(precision).map(|()| passes(&layer, &x))
        };
        let expected: Vec<_> = run(Device::reference())?.iter().map(values).collect();
        for device in cpus() {
            assert_all_near(&format!("{tokens} of {sizes:?} in {precision}"), &run(device)?, &expected);
        }
    }
    Ok(())
}

#[test]
fn experts_in_the_formats_of_gguf_pass_gradients_back() -> Result<()> {
    let x = normal(&[7, 256], &mut Rng::new(1));
    for precision in [Precision::Q4_0, Precision::Q4K, Precision::Q6K] {
        let gradient = |is_decoded: bool| {
            let mut layer = mixture([256, 256, 3], Device::cpu());
            layer.set_precision(precision)?;
            if is_decoded {
                layer.set_precision(Precision::F32)?;
            }
            Ok::<_, Error>(values(&grad(&x, |x| loss(&layer, x))))
        };
        // The forward pass rounds the input of two products in a row to 8 bits.
        let error = relative_error(&gradient(false)?, &gradient(true)?);
        assert!(error < 2e-2, "{precision} is off by {error}");
    }
    Ok(())
}

#[test]
fn a_recomputed_layer_has_the_same_gradients_and_an_empty_batch_no_loss() {
    let layer = mixture([6, 5, 4], Device::cpu());
    let x = normal(&[9, 6], &mut Rng::new(1));
    let recomputed = grad(&x, |x| {
        let (y, routing) = Routing::record(|| shapewise::recompute(|| layer.forward(x)));
        y.sin().sum_all() + routing.balance_loss()
    });
    assert_all_near("recomputed", &[recomputed], &[values(&grad(&x, |x| loss(&layer, x)))]);
    assert_values(&loss(&layer, &tensor::<f32>(&[], &[0, 6])), &[0.0]);
}

#[test]
fn the_threads_change_no_bit() {
    let x = normal(&[400, 48], &mut Rng::new(1)) + 1.0;
    let run = || passes(&mixture([48, 80, 5], Device::cpu()), &x).iter().map(bits).collect::<Vec<_>>();
    assert!(with_threads(1, run) == with_threads(3, run));
}

#[test]
fn second_derivatives_match_finite_differences() {
    const STEP: f32 = 2e-3;
    let layer = mixture([6, 5, 3], Device::cpu());
    let rng = &mut Rng::new(1);
    let x = normal(&[7, 6], rng);
    let (_, mut gate) = layer.parameters().swap_remove(1);
    let (direction, weights) = (normal(&[7, 6], rng), gate.tensor());
    let change = normal(&[15, 6], rng);
    let assert_slope = |got: &DynTensor, [above, below]: [DynTensor; 2]| {
        let error = relative_error(&values(got), &values(&((above - below) / (2.0 * STEP))));
        assert!(error < 3e-3, "off by {error}");
    };
    let by_input = |x: &DynTensor| grad(x, |x| loss(&layer, x));
    let by_gate = |x: &DynTensor| value_and_grad(&layer, |layer| loss(layer, x)).1.get(&gate).unwrap();

    let (_, grads) = value_and_grad(&layer, |_| (by_input(&x) * &direction).sum_all());
    assert_slope(&grads.get(&gate).unwrap(), [STEP, -STEP].map(|step| by_gate(&(&x + &direction * step))));

    let mixed = grad(&x, |x| (by_gate(x) * &change).sum_all());
    mixed.eval().unwrap();
    let sides = [STEP, -STEP].map(|step| {
        gate.set(&(&weights + &change * step)).unwrap();
        by_input(&x)
    });
    assert_slope(&mixed, sides);
}

#[test]
fn mapped_examples_give_what_a_loop_does() -> Result<()> {
    let layer = mixture([6, 5, 4], Device::cpu());
    let xs = Tensor::<shape![3, 9, 6]>::normal(&mut Rng::new(1));
    let examples = [0, 1, 2].map(|at| xs.narrow::<0, Const<1>>(at).into_dyn());
    let looped = examples.each_ref().map(|x| passes(&layer, x));
    let expected: Vec<Vec<f64>> =
        (0..6).map(|at| looped.iter().flat_map(|tensors| values(&tensors[at])).collect()).collect();

    let (_, grads) = per_example_grads(&layer, &xs, loss);
    let mut mapped = vec![
        vmap(&xs, |x| layer.forward(&x.clone().into_dyn())).into_dyn(),
        grad(&xs, |xs| vmap(xs, |x| loss(&layer, x)).sum_all()).into_dyn(),
    ];
    mapped.extend(layer.parameters().iter().map(|(_, param)| grads.get(param).unwrap().into_dyn()));
    assert_all_near("mapped", &mapped, &expected);

    // Here each example multiplies by weights of its own: its gradient.
    let (_, gate) = layer.parameters().swap_remove(1);
    let penalty = |x: &DynTensor| {
        let (_, grads) = value_and_grad(&layer, |layer| loss(layer, x));
        grads.get(&gate).unwrap().square().sum_all()
    };
    let expected = examples.iter().flat_map(|x| values(&grad(x, penalty))).collect();
    let mapped = vmap(&xs, |x| grad(&x.clone().into_dyn(), penalty)).into_dyn();
    assert_all_near("second", &[mapped], &[expected]);
    Ok(())
}

#[test]
fn one_compiled_step_serves_any_routing_and_its_work_does_not_grow_with_the_experts() -> Result<()> {
    let (tokens, width, intermediate_size) = (50, 12, 20);
    for experts in [3, 24] {
        let mut layer = mixture([width, intermediate_size, experts], Device::cpu());
        let (mut looped, mut optimizers) = (layer.clone(), [AdamW::new(0.01), AdamW::new(0.01)]);
        let [for_step, for_loop] = &mut optimizers;
        let mut step = TrainStep::new(&mut layer, for_step, |layer, x: &DynTensor| loss(layer, x));
        for turn in 0..5 {
            // The further the tokens are shifted, the more alike they choose.
            let x = normal(&[tokens, width], &mut Rng::new(turn)) + turn as f32;
            x.eval()?;
            let (result, profile) = Profile::record(|| step.call(&x)?.item());
            let grouped =
                profile.kernels().into_iter().filter(|kernel| kernel.name.starts_with("routed_matmul"));
            // Three matrices in two passes, and the gradient between the layers, for two choices of each token.
            let needed = 7 * 2 * (2 * tokens) * width * intermediate_size;
            assert_eq!(grouped.map(|kernel| kernel.flops).sum::<f64>(), needed as f64);
            assert!(turn < 3 || profile.plans_compiled == 0, "{profile}");
            let (expected, grads) = value_and_grad(&looped, |layer| loss(layer, &x));
            for_loop.step(&mut looped, grads)?;
            assert_eq!(result?, expected.item()?);
        }
        drop(step);
        assert!(weights(&layer) == weights(&looped));
    }
    Ok(())
}

#[test]
fn a_gpu_trains_at_the_cost_of_the_chosen_experts() -> Result<()> {
    let operations = |experts: usize| {
        let layer = mixture([128, 256, experts], "dry:h100+mixed".parse()?);
        let x = on(layer.device(), &normal(&[1024, 128], &mut Rng::new(0)));
        let (_, mut grads) = value_and_grad(&layer, |layer| loss(layer, &x));
        let (result, profile) = Profile::record(|| grads.eval());
        result.map(|()| profile.kernels().iter().map(|kernel| kernel.flops).sum::<f64>())
    };
    let (few, many) = (operations(4)?, operations(32)?);
    assert!(few > 0.0 && many < 1.05 * few, "{few} and {many}");
    Ok(())
}

#[test]
fn adapters_train_through_quantized_experts() -> Result<()> {
    let mut model = (Linear::<32, 32>::new(&mut Rng::new(0)), mixture([32, 64, 4], Device::cpu()));
    model.set_precision(Precision::Q4_0)?;
    Lora::new(4).attach(&mut model, &mut Rng::new(1))?;
    let x = normal(&[40, 32], &mut Rng::new(2));
    let mut optimizer = AdamW::new(0.01);
    let mut losses = Vec::new();
    for _ in 0..20 {
        let (loss, grads) = value_and_grad(&model, |model| (model.forward(&x) - 0.1).square().mean_all());
        optimizer.step(&mut model, grads)?;
        losses.push(loss.item()?);
    }
    assert!(losses[19] < 0.8 * losses[0], "{losses:?}");
    Ok(())
}

#[test]
fn recordings_nest_and_mistakes_are_named() {
    let [small, large] = [3, 4].map(|experts| mixture([6, 5, experts], Device::cpu()));
    let x = normal(&[7, 6], &mut Rng::new(1));
    let ((_, inner), outer) = Routing::record(|| {
        let y = small.forward(&x);
        Routing::record(|| large.forward(&y))
    });
    assert_eq!(bits(&outer.layers()[1].balance_loss()), bits(&inner.balance_loss()));
    assert_contains(&panic_message(|| outer.balance_loss()), &["of 3 and of 4 experts", "layers()"]);
    let mask = vector(&[true; 5]);
    assert_contains(&panic_message(|| inner.clone().masked(&mask)), &["7 tokens", "5"]);
    assert_values(&inner.masked(&vector(&[false; 7])).balance_loss(), &[0.0]);
    let ((), nothing) = Routing::record(|| ());
    assert_contains(&panic_message(|| nothing.balance_loss()), &["no `MixtureOfExperts` was called"]);
}

#[test]
fn top_k_takes_the_first_of_a_stable_sort_at_any_length() -> Result<()> {
    let rng = &mut Rng::new(3);
    let odd = [f32::NAN, -0.0, 0.0, f32::INFINITY, f32::NEG_INFINITY];
    for len in [31, 32, 33, 64, 95, 1100] {
        let lines: [Vec<f32>; 5] = [
            (0..len).map(|_| rng.normal() as f32).collect(),
            (0..len).map(|_| (rng.normal() as f32 * 2.0).round()).collect(),
            (0..len).map(|_| pick(&odd, rng)).collect(),
            // The greatest all lie in one lane, and at the end.
            (0..len).map(|at| if at % 32 == 5 { at as f32 } else { -1.0 }).collect(),
            (0..len).map(|at| at as f32).collect(),
        ];
        for wanted in [1, 2, 8, 31, 32, 33].into_iter().filter(|&wanted| wanted <= len) {
            let first = |line: &Vec<f32>| {
                let mut order: Vec<u32> = (0..len as u32).collect();
                order.sort_by(|&a, &b| {
                    let [a, b] = [a, b].map(|at| line[at as usize]);
                    b.partial_cmp(&a).unwrap_or(b.is_nan().cmp(&a.is_nan()))
                });
                order.into_iter().take(wanted)
            };
            let expected: Vec<u32> = lines.iter().flat_map(first).collect();
            for device in cpus() {
                let x = on(device, &tensor(&lines.concat(), &[lines.len(), len]));
                assert_eq!(
                    x.topk_sized::<1, _>(Dyn::size(wanted)).1.to_vec()?,
                    expected,
                    "{wanted} of {len}"
                );
            }
        }
    }
    Ok(())
}

#[test]
fn a_block_takes_a_mixture_of_constant_sizes() -> Result<()> {
    let rng = &mut Rng::new(0);
    let experts = MixtureOfExperts::<Const<8>, Const<6>, Const<4>>::new(2, rng).normalized();
    let attention = AttentionConfig::new(2, Size::<Const<4>>::fixed()).build(Size::fixed(), rng);
    let block = TransformerBlock::new(RmsNorm::new(), attention, experts.clone());
    let x = Tensor::<shape![3, 8]>::normal(rng);
    assert_eq!(block.mlp.forward(&x).to_vec()?, experts.forward(&x).to_vec()?);
    Ok(())
}
