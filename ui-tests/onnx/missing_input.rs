use shapewise::prelude::*;

shapewise::onnx!("encoder.onnx");
use encoder::{BatchSize, Model, SequenceLength};

fn run(model: &Model, ids: &Tensor<shape![BatchSize, SequenceLength], i64>) {
    let _ = model.forward(ids);
}

fn main() {}
