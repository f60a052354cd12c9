//! Factorizations and solves. They work in the wide type, and round their results once.

use super::Raw;
use crate::error::Result;
use crate::graph::Node;
use crate::ir::{Numerical, Op};
use crate::shape::check::{self, Verdict};

/// What a solve's first operand is.
#[derive(Clone, Copy)]
pub(crate) enum System {
    General,
    Triangular {
        upper: bool,
    },
    /// The Cholesky factor of the matrix.
    Factored,
}

/// A check of a matrix's rows and columns.
type Form = fn(Option<usize>, Option<usize>) -> Verdict;

impl Raw {
    /// The widened matrices, if they have this `form`.
    fn matrices(&self, op: &'static str, form: Form) -> Result<Node> {
        self.require(op, form(Some(self.size(op, -2)?), Some(self.size(op, -1)?)))?;
        Ok(self.node.widened())
    }

    /// The same where the result's type names the shorter side. An untyped tensor may have either form.
    fn rectangles(&self, op: &'static str, form: Form) -> Result<Node> {
        self.matrices(op, if self.axes.rank().is_some() { form } else { |_, _| None })
    }

    fn rounded<const N: usize>(&self, results: [Node; N]) -> [Node; N] {
        results.map(|result| result.cast(self.node.dtype()))
    }

    pub(crate) fn cholesky(&self) -> Result<Node> {
        let a = self.matrices("cholesky", check::square)?;
        Ok(Node::numerical(Numerical::Cholesky, &[&a]).cast(self.node.dtype()))
    }

    #[track_caller]
    pub(crate) fn solve(&self, op: &'static str, system: System, b: &Self) -> Result<Node> {
        let a = self.matrices(op, check::square)?;
        let is_vector = b.node.rank() == 1;
        let found = b.size(op, if is_vector { -1 } else { -2 })?;
        if let Some(problem) = check::equations(Some(self.size(op, -2)?), Some(found)) {
            return self.mismatch(op, b, problem.as_str());
        }
        self.broadcasts(op, b, 2)?;
        let rows = if is_vector { b.node.unsqueeze(0) } else { b.node.t() };
        let solutions = match system {
            System::General => solved(&a, &rows),
            System::Triangular { upper } => rows.over_triangle(&a, upper, true),
            System::Factored => rows.over_triangle(&a, false, true).over_triangle(&a, false, false),
        };
        let x = if is_vector { solutions.squeeze(&[solutions.rank() - 2]) } else { solutions.t() };
        Ok(x.cast(self.node.dtype()))
    }

    pub(crate) fn inverse(&self) -> Result<Node> {
        let a = self.matrices("inverse", check::square)?;
        Ok(solved(&a, &a.identity_like()).t().cast(self.node.dtype()))
    }

    pub(crate) fn slogdet(&self, op: &'static str, must_be_positive: bool) -> Result<[Node; 2]> {
        Ok(self.rounded(slogdet(&self.matrices(op, check::square)?, must_be_positive)))
    }

    pub(crate) fn det(&self) -> Result<Node> {
        let [sign, log] = slogdet(&self.matrices("det", check::square)?, false);
        Ok(sign.mul(log.exp()).cast(self.node.dtype()))
    }

    pub(crate) fn qr(&self, op: &'static str, form: Form) -> Result<[Node; 2]> {
        let a = self.rectangles(op, form)?;
        Ok(self.rounded(Node::numerical(Numerical::Qr, &[&a]).qr_parts(&a)))
    }

    pub(crate) fn eigh(&self) -> Result<[Node; 2]> {
        let a = self.matrices("eigh", check::square)?;
        Ok(self.rounded(Node::numerical(Numerical::Eigh, &[&a]).eigh_parts(&a)))
    }

    pub(crate) fn svd(&self, op: &'static str, form: Form) -> Result<[Node; 3]> {
        let a = self.rectangles(op, form)?;
        Ok(self.rounded(Node::numerical(Numerical::Svd, &[&a]).svd_parts(&a)))
    }
}

/// Gradients go from a solve straight to the matrix, and use these factors again.
fn lu(a: &Node) -> Node {
    Node::numerical(Numerical::Lu, &[&a.then(Op::Detach)])
}

/// For each row `b`, the `x` of `a x = b`.
#[track_caller]
fn solved(a: &Node, rows: &Node) -> Node {
    Node::solve(Numerical::Solve { transposed: false }, &[&lu(a), rows, a])
}

fn slogdet(a: &Node, must_be_positive: bool) -> [Node; 2] {
    let [sign, log] = Node::numerical(Numerical::Slogdet { must_be_positive }, &[&lu(a), a]).slogdet_parts();
    [sign.then(Op::Detach), log]
}
