use shapewise::prelude::*;

use crate::common::*;

/// The expected texts are NumPy's, but for Rust's spelling of the booleans.
#[test]
fn tensors_print_as_in_numpy() {
    let cases = [
        (Tensor::new([[1f32, -2.5], [30.25, 0.1]]).to_string(), "[[ 1.   -2.5 ]\n [30.25  0.1 ]]"),
        (Tensor::<shape![2, 1, 2], i32>::arange().to_string(), "[[[0 1]]\n\n [[2 3]]]"),
        (Tensor::new([1e-6f32, 250.]).to_string(), "[1.0e-06 2.5e+02]"),
        (Tensor::new([f32::NAN, 1., f32::NEG_INFINITY]).to_string(), "[ nan   1. -inf]"),
        (format!("{:.2}", Tensor::new([1f64 / 3., 0.5])), "[0.33 0.5 ]"),
        (Tensor::new([true, false]).to_string(), "[ true false]"),
        (Tensor::new(7u8).to_string(), "7"),
        (Tensor::<shape![0, 3]>::zeros().to_string(), "[]"),
        (Tensor::<shape![2000], i64>::arange().to_string(), "[   0    1    2 ... 1997 1998 1999]"),
        (Tensor::<shape![1001, 1], u8>::zeros().to_string(), "[[0]\n [0]\n [0]\n ...\n [0]\n [0]\n [0]]"),
        (
            Tensor::<shape![30], u32>::arange().to_string(),
            "[ 0  1  2  3  4  5  6  7  8  9 10 11 12 13 14 15 16 17 18 19 20 21 22 23\n 24 25 26 27 28 29]",
        ),
    ];
    cases.iter().for_each(|(got, expected)| assert_eq!(got, expected));
    assert_eq!(
        format!("{:?}", Tensor::<shape![Batch]>::ones_sized(sizes![Batch::size(2)])),
        "Tensor f32 [Batch=2]\n[1. 1.]"
    );
    assert!(
        Tensor::new([1f32])
            .gather_rows(&Tensor::new([4]))
            .to_string()
            .starts_with("<index 4 is out of range")
    );
}

#[test]
fn a_graph_prints_as_text_and_as_dot() {
    let x = Tensor::new([1f32, 2.]);
    let y = (&x * 0.1).lt(&x);
    assert_eq!(
        y.graph_text(),
        "%0: f32 [2] = data\n%1: f32 [] = 0.1\n%2: f32 [2] = mul(%0, %1)\n%3: bool [2] = lt(%2, %0)\n"
    );
    let dot = "digraph {\n  node [shape=box];\n  n0 [label=\"data\\nf32 [2]\"];\n  n1 [label=\"exp\\nf32 [2]\"];\n  n0 -> n1;\n}\n";
    assert_eq!(x.exp().graph_dot(), dot);
    y.eval().unwrap();
    assert_eq!(y.graph_text(), "%0: bool [2] = data\n");
}
