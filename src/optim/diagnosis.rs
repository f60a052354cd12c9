//! Finds out why a step was refused, by computing its gradients once more. A step that succeeds pays nothing for it.

use rustc_hash::{FxHashMap, FxHashSet};

use crate::error::{Error, Result};
use crate::graph::{Node, Visit, sites, walk};
use crate::ir::{DType, Reduction, Site};

/// A gradient, or a buffer's news. It is known by its id, since a handle on it would make the step keep its value.
pub(super) struct Suspect {
    pub node: u64,
    /// The position of its parameter.
    pub at: usize,
}

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Health {
    Finite,
    Infinite,
    NotANumber,
}

/// What is remembered of a node.
struct Outline {
    name: String,
    site: Option<Site>,
    inputs: Vec<usize>,
    is_forward: bool,
    is_data: bool,
}

/// The error for a step whose `norm` has failed its check. `suspects` are in the order of the model.
pub(super) fn diagnose(
    norm: &Node,
    losses: &[Node],
    suspects: &[Suspect],
    path: impl Fn(usize) -> String,
    finds_op: bool,
) -> Result<Error> {
    let (all, _) = walk(&[norm], |_, _| true);
    // Whatever follows the check would fail again.
    let roots: FxHashSet<u64> = suspects.iter().map(|suspect| suspect.node).collect();
    let roots: Vec<&Node> =
        all.iter().map(|visit| &visit.node).filter(|node| roots.contains(&node.id())).collect();
    let (visits, _) = walk(&roots, |_, _| true);
    drop(all);
    let positions: FxHashMap<u64, usize> = visits.iter().map(|visit| visit.node.id()).zip(0..).collect();
    let suspects: Vec<(usize, usize)> =
        suspects.iter().filter_map(|suspect| Some((*positions.get(&suspect.node)?, suspect.at))).collect();
    let mut examined: Vec<usize> =
        if finds_op { (0..visits.len()).collect() } else { suspects.iter().map(|&(node, _)| node).collect() };
    examined.retain(|&at| {
        let node = &visits[at].node;
        node.dtype().is_float() && node.len() > 0 && !node.op().is_tuple()
    });
    let outlines = if finds_op { outlines(&visits, losses) } else { Vec::new() };
    let health = examine(visits, &examined)?;

    let Some(&(node, at)) = suspects.iter().find(|&&(node, _)| health[node] != Health::Finite) else {
        return Ok(Error::non_finite_gradients(None, None));
    };
    Ok(Error::non_finite_gradients(Some(path(at)), finds_op.then(|| origin(&outlines, &health, node))))
}

fn outlines(visits: &[Visit], losses: &[Node]) -> Vec<Outline> {
    let (forward, _) = walk(&losses.iter().collect::<Vec<_>>(), |_, _| true);
    let forward: FxHashSet<u64> = forward.iter().map(|visit| visit.node.id()).collect();
    let outline = |(visit, site): (&Visit, Option<Site>)| {
        // A tuple has no value to examine, so each of its results stands for it.
        let op =
            visit.inputs().map(|at| &visits[at]).find(|input| input.node.op().is_tuple()).unwrap_or(visit);
        Outline {
            name: op.node.op().name(),
            site,
            inputs: op.inputs().collect(),
            is_forward: forward.contains(&visit.node.id()),
            is_data: visit.inputs.is_empty(),
        }
    };
    visits.iter().zip(sites(visits)).map(outline).collect()
}

/// That of each visit, from one evaluation. Those that are not `examined` count as finite.
fn examine(visits: Vec<Visit>, examined: &[usize]) -> Result<Vec<Health>> {
    let grade = |&at: &usize| {
        let x = &visits[at].node;
        let faults = x.is_finite().not().cast(DType::F32).add(x.is_nan().cast(DType::F32));
        faults.reduce(Reduction::Max, &x.all_axes()).reshape(&[1])
    };
    let mut health = vec![Health::Finite; visits.len()];
    if examined.is_empty() {
        return Ok(health);
    }
    let grades = Node::concat(&examined.iter().map(grade).collect::<Vec<_>>().iter().collect::<Vec<_>>(), 0);
    // Whatever is still held would be stored.
    drop(visits);
    for (&at, &faults) in examined.iter().zip(&*grades.array()?.dense::<f32>()?) {
        health[at] = [Health::Finite, Health::Infinite, Health::NotANumber][faults as usize];
    }
    Ok(health)
}

/// Follows the values that are not finite from `node` back to the op that made them of finite ones.
fn origin(outlines: &[Outline], health: &[Health], mut node: usize) -> String {
    // A mask's -inf is data, and harmless more often than a computed one.
    let blame = |&input: &usize| (health[input], !outlines[input].is_data);
    while let Some(input) = outlines[node].inputs.iter().copied().max_by_key(blame)
        && health[input] != Health::Finite
    {
        node = input;
    }
    let Outline { name, site, is_forward, is_data, .. } = &outlines[node];
    let value = if health[node] == Health::NotANumber { "NaN" } else { "an infinity" };
    let place = site.map_or(String::new(), |site| format!(" at {site}"));
    match (is_data, is_forward) {
        (true, _) => format!("{value} is in the data or the weights that are used{place}"),
        (false, true) => format!("`{name}` gave {value}{place}"),
        (false, false) => format!("`{name}` gave {value} in the gradient of the op{place}"),
    }
}
