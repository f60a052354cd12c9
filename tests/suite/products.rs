//! What mixed precision makes of linear layers on a GPU, as a dry run tells it. `device_check` has their values.

use shapewise::KernelProfile;
use shapewise::prelude::*;

type Layer = Dense<Dyn, Dyn>;

fn card(name: &str) -> Device {
    format!("dry:{name}+mixed").parse().unwrap()
}

fn launches<R>(work: impl FnOnce() -> Result<R>) -> Vec<KernelProfile> {
    let (result, profile) = Profile::record(work);
    result.unwrap();
    profile.estimated_launches().to_vec()
}

fn library_calls(launches: &[KernelProfile]) -> Vec<&str> {
    launches.iter().filter(|launch| launch.library.is_some()).map(|launch| &launch.name[..]).collect()
}

/// It takes no memory on the host.
fn filled(sizes: &[usize], device: Device) -> Result<DynTensor> {
    let x = DynTensor::<f32>::ones_sized(Sizes::any([1])).to_device(device)?
        + DynTensor::<f32>::arange_sized(Sizes::any(sizes));
    x.eval().map(|()| x)
}

fn layer(inputs: usize, outputs: usize, device: Device) -> Layer {
    let weights = filled(&[outputs, inputs], device).unwrap().typed().unwrap();
    let bias = filled(&[outputs], device).unwrap().typed().unwrap();
    Dense::from_params(Param::new(weights), Some(Param::new(bias)))
}

#[test]
fn layers_of_one_input_are_one_product_unless_they_widen_it_or_have_few_rows() {
    let device = card("h200");
    let products = |rows: usize, outputs: [usize; 3]| {
        let (layers, x) =
            (outputs.map(|outputs| layer(256, outputs, device)), filled(&[rows, 256], device).unwrap());
        launches(|| eval(layers.each_ref().map(|layer| layer.forward(&x))))
    };
    assert_eq!(library_calls(&products(512, [256, 128, 128])), ["matmul 512x256x512 cast add"]);
    let expected = ["matmul 512x256x1024 cast add", "matmul 512x256x256 cast add"];
    assert_eq!(library_calls(&products(512, [1024, 128, 128])), expected);
    assert!(products(64, [256, 128, 128]).iter().all(|launch| !launch.name.contains("64x256x512")));
}

#[test]
fn an_adapter_adds_no_library_call_and_no_pass_in_f32() {
    let (device, [rows, width]) = (card("h200"), [2048, 1024]);
    let step = |has_adapters: bool| {
        let mut model = vec![layer(width, width, device), layer(width, width, device)];
        if has_adapters {
            Lora::new(8).attach(&mut model, &mut Rng::new(0)).unwrap();
        }
        let x = filled(&[rows, width], device).unwrap();
        let loss = |model: &Vec<Layer>| model[1].forward(&model[0].forward(&x).tanh()).square().mean_all();
        launches(|| value_and_grad(&model, loss).1.eval())
    };
    let all = step(true);
    // Two layers forward, and one back.
    assert_eq!(library_calls(&all), ["matmul 2048x1024x1024 cast add"; 3]);
    // Forward, an adapter reads its input and writes a correction. Back, it reads three matrices, and the second writes one.
    let thin: f64 = all
        .iter()
        .filter(|launch| launch.library.is_none() && launch.name.starts_with("matmul"))
        .map(|launch| launch.bytes)
        .sum();
    let matrices = thin / (2 * rows * width) as f64;
    assert!((10.0..13.0).contains(&matrices), "{matrices} in {all:?}");
    assert!(all.len() <= step(false).len() + 8, "{all:?}");
}

/// No other test may run out of memory on this card, since that gives up the casts of all.
#[test]
fn weights_are_cast_until_they_stay_the_same_and_again_after_memory_was_short() {
    let (device, side) = (card("t4"), 32768);
    // Of the card's 16 GB, the weights take 4.3, and their cast 2.1.
    let (mut layer, x) = (layer(side, side, device), filled(&[128, side], device).unwrap());
    let casts = |layer: &Layer| {
        let all = launches(|| layer.forward(&x).eval());
        all.iter().any(|launch| launch.name.starts_with("loop") && launch.bytes >= (6 * side * side) as f64)
    };
    assert_eq!([(); 4].map(|()| casts(&layer)), [true, true, false, false]);
    for _ in 0..3 {
        layer.weight.set(&-layer.weight.tensor()).unwrap();
        assert!(casts(&layer));
    }
    assert_eq!([(); 2].map(|()| casts(&layer)), [true, false]);
    device.release_memory();
    assert_eq!([(); 3].map(|()| casts(&layer)), [true, true, false]);
    drop(filled(&[10 << 28], device).expect("10.7 GB fit beside the weights alone"));
    assert_eq!([(); 3].map(|()| casts(&layer)), [true, true, false]);
}

#[test]
fn only_the_tanh_form_of_gelu_joins_a_product_and_only_on_hopper() {
    let step = |device: Device, gelu: fn(&DynTensor) -> DynTensor| {
        let model = vec![layer(256, 1024, device), layer(1024, 256, device)];
        let x = filled(&[512, 256], device).unwrap();
        let loss = |model: &Vec<Layer>| model[1].forward(&gelu(&model[0].forward(&x))).square().mean_all();
        let all = launches(|| value_and_grad(&model, loss).1.eval());
        Vec::from_iter(
            library_calls(&all).into_iter().filter(|name| name.contains("gelu")).map(str::to_owned),
        )
    };
    assert_eq!(
        step(card("h200"), DynTensor::gelu_tanh),
        ["matmul 512x256x1024 gelu", "matmul 512x256x1024 gelu_grad"]
    );
    assert_eq!(step(card("h200"), DynTensor::gelu), [""; 0]);
    assert_eq!(step(card("t4"), DynTensor::gelu_tanh), [""; 0]);
}
