shapewise::onnx!("no_such_model.onnx");

fn main() {}
