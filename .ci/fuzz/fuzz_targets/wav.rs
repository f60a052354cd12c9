//! WAV files. Seed it with `tests/fixtures/media/sounds`.

#![no_main]

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    let path = std::env::temp_dir().join(format!("shapewise-fuzz-{}.wav", std::process::id()));
    std::fs::write(&path, bytes).unwrap();
    let _ = shapewise::models::whisper::read_wav(&path);
    std::fs::remove_file(path).unwrap();
});
