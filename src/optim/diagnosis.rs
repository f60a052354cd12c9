//! Finds out why a step was refused, by computing its gradients once more. A step that succeeds pays nothing for it.

use rustc_hash::{FxHashMap, FxHashSet};

use crate::error::{Error, Result};
use crate::graph::{Node, Visit, sites, walk};
use crate::ir::{DType, Op, Reduction, Site};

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
    /// Whether the program itself states its value, as for the -inf of a mask.
    is_literal: bool,
    /// The `ForLoop` whose result it is.
    for_loop: Option<Node>,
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
        has_floats(node.op(), node.dtype(), node.shape())
    });
    let outlines = if finds_op { outlines(&visits, losses) } else { Vec::new() };
    let health = examine(visits, &examined)?;

    let Some(&(node, at)) = suspects.iter().find(|&&(node, _)| health[node] != Health::Finite) else {
        return Ok(Error::non_finite_gradients(None, None));
    };
    let origin = finds_op.then(|| origin(&outlines, &health, node)).transpose()?;
    Ok(Error::non_finite_gradients(Some(path(at)), origin))
}

fn has_floats(op: &Op, dtype: DType, shape: &[usize]) -> bool {
    dtype.is_float() && !shape.contains(&0) && !op.is_tuple()
}

/// The worst `Health` along `axes` of `x`, as a number.
fn grade(x: &Node, axes: &[usize]) -> Node {
    let faults = x.is_finite().not().cast(DType::F32).add(x.is_nan().cast(DType::F32));
    let worst = faults.reduce(Reduction::Max, axes);
    worst.reshape(&[worst.len()])
}

/// Evaluates `grades` together.
fn read(grades: Vec<Node>) -> Result<Vec<Health>> {
    if grades.is_empty() {
        return Ok(Vec::new());
    }
    let all = Node::concat(&grades.iter().collect::<Vec<_>>(), 0);
    drop(grades);
    let health = |&grade: &f32| [Health::Finite, Health::Infinite, Health::NotANumber][grade as usize];
    Ok(all.array()?.dense::<f32>()?.iter().map(health).collect())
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
            is_forward: forward.contains(&op.node.id()),
            is_data: visit.inputs.is_empty(),
            is_literal: matches!(visit.node.op(), Op::Const(_) | Op::Scalar),
            for_loop: matches!(op.node.op(), Op::ForLoop(_)).then(|| op.node.clone()),
        }
    };
    visits.iter().zip(sites(visits)).map(outline).collect()
}

/// That of each visit, from one evaluation. Those that are not `examined` count as finite.
fn examine(visits: Vec<Visit>, examined: &[usize]) -> Result<Vec<Health>> {
    let grades = examined.iter().map(|&at| grade(&visits[at].node, &visits[at].node.all_axes())).collect();
    let mut health = vec![Health::Finite; visits.len()];
    // Whatever is still held would be stored.
    drop(visits);
    for (&at, found) in examined.iter().zip(read(grades)?) {
        health[at] = found;
    }
    Ok(health)
}

/// Follows the values that are not finite from `node` back to the op that made them of finite ones.
fn origin(outlines: &[Outline], health: &[Health], mut node: usize) -> Result<String> {
    // A mask's -inf is data, and harmless more often than a computed one.
    let blame = |&input: &usize| (health[input], !outlines[input].is_data);
    let leads_on = |node: usize, input: usize| {
        // A loop is many ops, so an infinity that it is given need not be the cause of its NaN.
        let least = if outlines[node].for_loop.is_some() { health[node] } else { Health::Infinite };
        health[input] >= least && !outlines[input].is_literal
    };
    while let Some(input) = outlines[node].inputs.iter().copied().max_by_key(blame)
        && leads_on(node, input)
    {
        node = input;
    }
    let Outline { name, site, is_forward, is_data, for_loop, .. } = &outlines[node];
    let inside = for_loop.as_ref().map(|tuple| first_in_loop(tuple, health[node])).transpose()?.flatten();
    let (name, site) = inside.unwrap_or((name.clone(), *site));
    let value = if health[node] == Health::NotANumber { "NaN" } else { "an infinity" };
    let place = site.map_or(String::new(), |site| format!(" at {site}"));
    Ok(match (is_data, is_forward) {
        (true, _) => format!("{value} is in the data or the weights that are used{place}"),
        (false, true) => format!("`{name}` gave {value}{place}"),
        (false, false) => format!("`{name}` gave {value} in the gradient of the op{place}"),
    })
}

/// The name and the line of the first op in the loop `tuple` whose result has this `health`.
fn first_in_loop(tuple: &Node, health: Health) -> Result<Option<(String, Option<Site>)>> {
    let for_loop = tuple.for_loop();
    let instrs = &for_loop.body.instrs;
    let is_computed = |&at: &usize| {
        let instr = &instrs[at];
        !instr.inputs.is_empty() && has_floats(&instr.op, instr.dtype, &instr.shape)
    };
    let positions: Vec<usize> = (0..instrs.len()).filter(is_computed).collect();
    let by_step = |&at: &usize| {
        let stacked = tuple.stacked(at);
        grade(&stacked, &stacked.all_axes()[1..])
    };
    let found = read(positions.iter().map(by_step).collect())?;
    let first_fault = |(steps, &at): (&[Health], &usize)| {
        let is_fault = |found: &Health| *found == health;
        let turn = if for_loop.is_reversed {
            steps.iter().rev().position(is_fault)
        } else {
            steps.iter().position(is_fault)
        };
        Some((turn?, at))
    };
    let first = found.chunks(for_loop.steps).zip(&positions).filter_map(first_fault).min();
    Ok(first.map(|(_, at)| (instrs[at].op.name(), tuple.site_in_body(at))))
}
