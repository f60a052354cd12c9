//! Loops, functions, old opsets, narrow types and sampling against ONNX Runtime (`tests/fixtures/make_onnx_control.py`), and
//! the odds of the random operators.

use shapewise::io::TensorFile;
use shapewise::onnx::{ElementType, Model, Port, Value, save_npz};
use shapewise::prelude::*;
use shapewise::{DType, trace};

use crate::common::*;

shapewise::onnx!("tests/fixtures/onnx/classifier.onnx");

fn cases() -> TensorFile {
    TensorFile::open(fixture_file("../onnx/control.npz")).unwrap()
}

fn bytes(case: &str, part: &str) -> Vec<u8> {
    cases().get::<Any, u8>(&format!("{case}/{part}")).unwrap().to_vec().unwrap()
}

fn open(case: &str) -> Result<Model> {
    Model::from_bytes(case, bytes(case, "model"))
}

/// The recorded `inputs` or `outputs`.
fn recorded(case: &str, part: &str, ports: &[Port]) -> Result<Vec<Value>> {
    let file = TensorFile::from_bytes(case, bytes(case, part))?;
    ports.iter().map(|port| port.read(&file)).collect()
}

fn numbers(value: &Value) -> Vec<f64> {
    values(&value.cast(DType::F64.into()).typed::<Any, f64>().unwrap())
}

fn assert_same(name: &str, got: &Value, expected: &Value) {
    assert_eq!(format!("{got:?}"), format!("{expected:?}"), "{name}");
    match got.elements().zip(expected.elements()) {
        Some((got, expected)) => got.iter().zip(expected).for_each(|(a, b)| assert_same(name, a, b)),
        None => assert_near(name, &numbers(got), &numbers(expected), 1e-5, 1e-5),
    }
}

#[test]
fn small_models_match_onnx_runtime_on_each_device() -> Result<()> {
    let file = cases();
    let names: Vec<&str> =
        file.entries().iter().filter_map(|it| it.name().strip_suffix("/outputs")).collect();
    assert_eq!(names.len(), 19);
    for case in names {
        let mut model = open(case)?;
        let inputs = recorded(case, "inputs", model.inputs())?;
        let expected = recorded(case, "outputs", model.outputs())?;
        for device in devices() {
            model.to_device(device)?;
            let inputs = inputs.iter().map(|input| input.to_device(device)).collect::<Result<Vec<_>>>()?;
            for ((got, expected), port) in model.forward(&inputs)?.iter().zip(&expected).zip(model.outputs())
            {
                assert_same(&format!("{} of {case} on {device}", port.name()), got, expected);
            }
        }
    }
    Ok(())
}

#[test]
fn narrow_integers_keep_their_type_in_signatures_and_files() -> Result<()> {
    let model = open("narrow_integers")?;
    let port = &model.inputs()[0];
    assert_eq!((port.to_string().as_str(), port.dtype()), ("x i8 [100]", DType::I32));
    let outputs = model.forward(&recorded("narrow_integers", "inputs", model.inputs())?)?;
    let path = folder("onnx_narrow").join("outputs.npz");
    save_npz(&path, model.outputs().iter().map(Port::name).zip(&outputs))?;
    let saved = TensorFile::open(&path)?;
    let listed: Vec<String> = saved.entries().iter().map(ToString::to_string).collect();
    assert_eq!(listed, ["a i8 [100]", "b i8 [100]", "c u16 [3]", "d i16 [3]", "e f32 [10, 10]"]);
    assert_eq!(saved.get::<Any, i32>("c")?.to_vec()?, [65535, 40000, 4464]);
    assert_eq!(saved.get::<Any, i32>("d")?.to_vec()?, [-1, -25536, 4464]);
    assert_eq!(numbers(&Value::from(vector(&[200, -129])).cast(ElementType::I8)), [-56., 127.]);
    Ok(())
}

#[test]
fn the_first_bin_of_an_stft_lies_above_the_real_axis() -> Result<()> {
    let model = open("signals")?;
    let spectra = numbers(&model.forward(&recorded("signals", "inputs", model.inputs())?)?[0]);
    // Each frame has seven bins.
    for frame in spectra.chunks(7 * 2) {
        assert!(frame[1] > 0. && frame[1] < 1e-30, "{frame:?}");
    }
    Ok(())
}

#[test]
fn a_sequence_is_no_tensor() -> Result<()> {
    let model = open("sequences")?;
    assert_eq!(model.inputs()[1].to_string(), "more sequence of f32 [?, 2]");
    let x = Value::from(Tensor::<shape![7, 2]>::ones());
    let cases = [
        (x.clone(), "is given f32 [7, 2]"),
        (Value::absent(), "is given nothing"),
        (Value::sequence([vector(&[1f32])]), "is given f32 [1] in it"),
        (Value::sequence([x.clone()]), "-2 is out of range"),
    ];
    for (more, cause) in cases {
        assert_contains(&error_message(model.forward(&[x.clone(), more])), &[cause]);
    }
    assert_contains(&error_message(Value::sequence([x]).typed::<Any, f32>()), &["a sequence of 1"]);
    Ok(())
}

#[test]
fn functions_that_recur_or_explode_are_refused() {
    assert_contains(&error_message(open("recursive")), &["recursive", "`own.A` calls itself"]);
    assert_contains(&error_message(open("exploding")), &["more than 1000000 nodes"]);
}

#[test]
fn a_weight_that_a_function_multiplies_trains() -> Result<()> {
    let model = open("functions")?;
    let listed: Vec<_> = model.parameters().into_iter().map(|(name, it)| (name, it.is_frozen())).collect();
    assert_eq!(listed, [("w".to_owned(), false)]);
    Ok(())
}

/// `(trips + 1) x`, by a loop of additions.
fn summed(trips: i64, x: &DynTensor) -> Result<DynTensor> {
    open("wide_loop")?.forward(&[tensor(&[trips], &[]).into(), x.clone().into()])?[0].typed()
}

#[test]
fn a_long_loop_leaves_a_short_graph_and_an_endless_one_is_refused() -> Result<()> {
    let x = vector(&[1f32, 2.]);
    let y = summed(5000, &x)?;
    let pending = y.graph_text().lines().count();
    assert!(pending < 512, "{pending}");
    assert_values(&y, &[5001., 10002.]);
    assert_contains(&error_message(summed(i64::MAX, &x)), &["at the Loop", "more than 1000000 trips"]);
    Ok(())
}

#[test]
fn a_long_loop_has_a_gradient_and_can_be_traced() -> Result<()> {
    let (model, x) = (open("wide_loop")?, vector(&[1f32, 2.]));
    let trips = tensor(&[200i64], &[]);
    let sum = |x: &DynTensor| -> DynTensor {
        model.forward(&[trips.clone().into(), x.clone().into()]).unwrap()[0].typed().unwrap()
    };
    assert_values(&shapewise::grad(&x, |x| sum(x).sum_all()), &[201., 201.]);
    assert_values(&trace(&x, sum)?.call(&vector(&[3f32, 0.]))?, &[603., 0.]);
    Ok(())
}

fn draws(model: &Model) -> Result<Vec<Vec<f64>>> {
    let logits = Tensor::new([[0.1f32, 0.2, 0.7]]).log();
    Ok(model.forward(&[vector(&[0.3f32; 4000]).into(), logits.into()])?.iter().map(numbers).collect())
}

#[test]
fn random_operators_have_their_odds() -> Result<()> {
    let mut model = open("random")?;
    model.seed(&mut Rng::new(0));
    let [normal, uniform, coins, classes, dropped, ..] = &draws(&model)?[..] else { unreachable!() };
    let share =
        |all: &[f64], test: &dyn Fn(f64) -> bool| all.iter().filter(|&&x| test(x)).count() as f64 / 4000.;
    let cases = [
        ("normal, below its mean", share(normal, &|x| x < 3.), 0.5),
        ("normal, within a deviation", share(normal, &|x| (1.0..5.).contains(&x)), 0.6827),
        ("uniform, in its range", share(uniform, &|x| (-1.0..5.).contains(&x)), 1.),
        ("uniform, in its first quarter", share(uniform, &|x| x < 0.5), 0.25),
        ("heads", share(coins, &|x| x == 1.), 0.3),
        ("first class", share(classes, &|x| x == 0.), 0.1),
        ("last class", share(classes, &|x| x == 2.), 0.7),
        ("dropped", share(dropped, &|x| x == 0.), 0.25),
        ("scaled up", share(dropped, &|x| (x - 0.4).abs() < 1e-6), 0.75),
    ];
    for (name, got, expected) in cases {
        // Four standard deviations.
        assert_near(name, &[got], &[expected], 4. * (expected * (1. - expected) / 4000f64).sqrt(), 0.);
    }
    Ok(())
}

#[test]
fn each_call_draws_anew_unless_the_node_has_a_seed() -> Result<()> {
    let mut model = open("random")?;
    model.seed(&mut Rng::new(1));
    let [first, second] = [draws(&model)?, draws(&model)?];
    let repeats: Vec<bool> = first.iter().zip(&second).map(|(a, b)| a == b).collect();
    assert_eq!(repeats, [false, false, false, false, false, true, true]);
    assert_ne!(first[6][..3], first[6][3..], "the trips of a loop");
    model.seed(&mut Rng::new(1));
    assert_eq!(draws(&model)?, first);
    assert_ne!(draws(&open("random")?)?[0], draws(&open("random")?)?[0]);
    Ok(())
}

#[test]
fn models_load_from_bytes_unless_they_have_external_data() -> Result<()> {
    let model =
        classifier::Model::from_bytes("built in", include_bytes!("../fixtures/onnx/classifier.onnx"))?;
    let file = TensorFile::open(fixture_file("../onnx/classifier.npz"))?;
    assert_values(&model.forward(&file.get("0.x")?)?.y, &values(&file.get::<Any, f32>("0.y")?));
    let external = Model::from_bytes("built in", include_bytes!("../fixtures/onnx/external.onnx"));
    assert_contains(&error_message(external), &["built in", "external data"]);
    Ok(())
}

#[test]
fn no_damage_to_these_models_panics() {
    let (file, rng) = (cases(), &mut Rng::new(0));
    let mut refused = 0;
    for case in file.entries().iter().filter_map(|it| it.name().strip_suffix("/inputs")) {
        let whole = bytes(case, "model");
        let inputs = recorded(case, "inputs", open(case).unwrap().inputs()).unwrap();
        // A condition that is damaged may hold for a million trips.
        for _ in 0..if case == "while" { 0 } else { 20 } {
            let mut damaged = whole.clone();
            let at = std::iter::repeat_with(|| rng.below(whole.len())).find(|&at| whole[at] < 8).unwrap();
            damaged[at] = pick(&[0, 1, 2, 3, 7, 100], rng);
            let Ok(model) = Model::from_bytes(case, damaged) else { continue };
            if let Err(error) = model.forward(&inputs).map_err(|error| error.to_string()) {
                // A panic that was caught would name neither a node nor an input.
                assert!(error.contains(": at the ") || error.contains(": it takes "), "{error}");
                refused += 1;
            }
        }
    }
    assert!(refused > 20, "{refused}");
}
