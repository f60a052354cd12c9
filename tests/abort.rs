//! Network configs with wrong sizes. `.ci/run` builds this with `panic = "abort"`, where no panic can be caught.

use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use shapewise::network::{Config, LayerPlugin, Network, Registry};
use shapewise::prelude::*;

/// An example's sizes, the layers, and a part of the error.
const CASES: [(&str, &str, &str); 16] = [
    ("[8]", r#"{"type": "linear", "inputs": 7, "outputs": 3}"#, "takes 7 features"),
    ("[3, 8, 8]", r#"{"type": "conv2d", "inputs": 4, "outputs": 3, "kernel": 3}"#, "do not fit"),
    ("[3, 8, 8]", r#"{"type": "conv2d", "outputs": 3, "kernel": 9}"#, "kernel"),
    ("[3, 8]", r#"{"type": "conv1d", "outputs": 3, "kernel": 3, "stride": 0}"#, "stride"),
    ("[3, 8, 8]", r#"{"type": "max_pool2d", "kernel": 9}"#, "kernel"),
    ("[3, 8]", r#"{"type": "avg_pool1d", "kernel": 2, "padding": 2}"#, "padding"),
    ("[3, 8]", r#"{"type": "reshape", "sizes": [5, 5]}"#, "cannot reshape"),
    ("[3, 8]", r#"{"type": "self_attention", "heads": 3}"#, "3 heads"),
    ("[3, 8]", r#"{"type": "causal_self_attention", "heads": 3}"#, "3 heads"),
    ("[3, 8]", r#"{"type": "decoder", "layers": 2, "heads": 5, "hidden": 4}"#, "5 heads"),
    ("[3, 8]", r#"{"type": "decoder_block", "heads": 2, "hidden": 4, "dropout": 2}"#, "between 0 and 1"),
    ("[3, 8]", r#"{"type": "learned_positions", "context": 2}"#, "longer than the context"),
    ("[3]", r#"{"type": "batch_norm", "momentum": -1}"#, "between 0 and 1"),
    ("[]", r#"{"type": "batch_norm"}"#, "out of range"),
    ("[]", r#"{"type": "flatten"}"#, "out of range"),
    ("[3, 8]", r#"{"type": "mine"}"#, "takes 5 features"),
];

fn build(input: &str, layers: &str, registry: &Registry) -> Result<Network> {
    let config = Config::from_json(&format!(r#"{{"input": {input}, "layers": [{layers}]}}"#))?;
    Network::new(&config, registry, &mut Rng::new(0))
}

fn main() -> Result<()> {
    // Where the program can unwind, a panic that is caught still shows here.
    static PANICS: AtomicUsize = AtomicUsize::new(0);
    std::panic::set_hook(Box::new(|panic| {
        PANICS.fetch_add(1, Relaxed);
        eprintln!("{panic}");
    }));
    let mut registry = Registry::standard();
    let mine = LayerPlugin::new(
        |(), at| Ok(Linear::<5, 6>::new(at.rng)),
        |layer, x: &DynTensor| {
            let [a, b] = layer.forward(x).chunk::<-1, 2>();
            (a.matmul(&b.t()) + x.sum_keep::<2>()).softmax::<2>()
        },
    );
    registry.layers.add("mine", mine)?;
    for (input, layers, part) in CASES {
        let message = build(input, layers, &registry).expect_err(layers).to_string();
        assert!(message.contains("layer 0") && message.contains(part), "{layers}: {message}");
    }

    let layers = r#"{"type": "layer_norm"}, {"type": "decoder", "layers": 1, "heads": 2, "hidden": 4}"#;
    for layers in [layers, layers.split_once(", ").expect("there are two").1] {
        let wider = Tensor::<shape![2, 3, 9]>::ones();
        let message = build("[3, 8]", layers, &registry)?.try_forward(&wider).expect_err(layers).to_string();
        assert!(message.contains("takes 8 features"), "{message}");
    }
    assert_eq!(PANICS.load(Relaxed), 0);
    println!(
        "every wrong size was an error, with panics set to {}",
        if cfg!(panic = "abort") { "abort" } else { "unwind" }
    );
    Ok(())
}
