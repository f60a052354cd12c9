//! GGUF: the tensors, and the config and the layout that a model gets. Seed it with `tests/fixtures/gguf`.

#![no_main]

use shapewise::models::ModelFiles;
use shapewise::models::decoder::Families;

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    if shapewise_fuzz::read_all(bytes.to_vec()).is_none() {
        return;
    }
    let path = std::env::temp_dir().join(format!("shapewise-fuzz-{}.gguf", std::process::id()));
    std::fs::write(&path, bytes).unwrap();
    if let Ok(files) = ModelFiles::open(&path) {
        let _ = (Families::new().architecture(files.config()), files.end_tokens(), files.sampling());
        if let Ok(weights) = files.weights() {
            weights
                .entries()
                .iter()
                .for_each(|entry| drop(weights.get::<shapewise::shape::Any, f32>(entry.name())));
        }
    }
    std::fs::remove_file(path).unwrap();
});
