//! Sound files. Seed it with `tests/fixtures/media/sounds` and `tests/fixtures/speech/sounds`.

#![no_main]

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    let _ = shapewise::models::whisper::audio_from_bytes("fuzz", bytes);
});
