use shapewise::shape::Idx;
use shapewise::prelude::*;

dim!(pub Nodes, pub Edges);

pub fn mistake(edges: &Tensor<shape![Edges, 8]>, nodes: &Tensor<shape![5], Idx<Nodes>>) {
    edges.gather_rows(nodes);
}

fn main() {}
