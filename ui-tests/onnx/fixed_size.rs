use shapewise::prelude::*;

shapewise::onnx!("classifier.onnx");

fn run(model: &classifier::Model, images: &Tensor<shape![classifier::Batch, 1, 8, 8]>) {
    let _ = model.forward(images);
}

fn main() {}
