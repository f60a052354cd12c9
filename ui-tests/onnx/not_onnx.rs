shapewise::onnx!("Cargo.toml");

fn main() {}
