//! Prints a small graph, its value and its gradients. With `--dot`, it prints the graph for Graphviz instead.

use shapewise::prelude::*;

type Inputs = (Tensor<shape![2, 3]>, Tensor<shape![3]>);

fn loss((x, w): &Inputs) -> Tensor<shape![]> {
    (x.matmul(w).relu() - 1.0).square().sum_all()
}

fn main() -> Result<()> {
    let inputs: Inputs = (Tensor::new([[1.0, 2.0, 3.0], [-1.0, 0.5, 0.0]]), Tensor::new([2.0, -1.0, 1.0]));
    let value = loss(&inputs);
    if std::env::args().any(|argument| argument == "--dot") {
        print!("{}", value.graph_dot());
        return Ok(());
    }
    println!("x =\n{}\nw = {}\n", inputs.0, inputs.1);
    println!("loss = sum((relu(x w) - 1)^2), as a graph:\n{}", value.graph_text());

    let (dx, dw) = grad(&inputs, loss);
    // A gradient is more graph, so it has a gradient too.
    let (_, curvature) = grad(&inputs, |inputs| grad(inputs, loss).1.sum_all());
    eval((&value, &dx, &dw, &curvature))?;
    println!("loss = {value}\ndloss/dx =\n{dx}\ndloss/dw = {dw}\nd(sum(dloss/dw))/dw = {curvature}");
    Ok(())
}
