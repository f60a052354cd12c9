//! ONNX: reading a file, and building its graph for a batch of images. Seed it with `tests/fixtures/onnx`.

#![no_main]

use shapewise::onnx::Model;
use shapewise::prelude::*;

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    let path = std::env::temp_dir().join(format!("shapewise-fuzz-{}.onnx", std::process::id()));
    std::fs::write(&path, bytes).unwrap();
    if let Ok(model) = Model::open(&path) {
        let _ = model.forward(&vec![Tensor::<shape![2, 3, 8, 8]>::ones().into(); model.inputs().len()]);
    }
    std::fs::remove_file(path).unwrap();
});
