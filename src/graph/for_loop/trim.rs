//! Leaves each `ForLoop` of a program only the results that are read, and the carries and inputs that those need.

use std::collections::BTreeSet;
use std::sync::Arc;

use rustc_hash::FxHashMap;
use smallvec::SmallVec;

use crate::ir::{ForLoop, Instr, Op, Program};

/// It has no dead code, and no loop has an empty input or result.
pub(in crate::graph) fn trimmed(mut program: Program) -> Program {
    let instrs = &mut program.instrs;
    let mut is_live = vec![false; instrs.len()];
    program.outputs.iter().for_each(|&output| is_live[output] = true);
    // For each loop: the positions of the instructions that take a result from it, each with that result.
    let mut readers = FxHashMap::<usize, Vec<(usize, usize)>>::default();
    // From the end, since a backward loop decides what its forward loop must keep.
    for at in (0..instrs.len()).rev() {
        if !is_live[at] {
            continue;
        }
        match instrs[at].op.clone() {
            Op::Output(index) if matches!(instrs[instrs[at].inputs[0] as usize].op, Op::ForLoop(_)) => {
                if instrs[at].len() == 0 {
                    make_constant(&mut instrs[at]);
                } else {
                    readers.entry(instrs[at].inputs[0] as usize).or_default().push((at, index));
                }
            }
            Op::ForLoop(for_loop) => {
                let readers = &readers[&at];
                let Trimmed { for_loop, inputs, results } =
                    with_results(&for_loop, readers.iter().map(|&(_, index)| index).collect());
                for &(reader, index) in readers {
                    instrs[reader].op = Op::Output(results.partition_point(|&kept| kept < index));
                }
                instrs[at].inputs = inputs.iter().map(|&input| instrs[at].inputs[input]).collect();
                instrs[at].op = Op::ForLoop(Arc::new(for_loop));
            }
            _ => {}
        }
        instrs[at].inputs().for_each(|input| is_live[input] = true);
    }
    program.without_dead_code()
}

fn make_constant(empty: &mut Instr) {
    (empty.op, empty.inputs, empty.slot) = (Op::Const(0), SmallVec::new(), None);
}

struct Trimmed {
    for_loop: ForLoop,
    /// Which of the old ones it has, in order.
    inputs: Vec<usize>,
    results: Vec<usize>,
}

fn with_results(old: &ForLoop, mut results: BTreeSet<usize>) -> Trimmed {
    let mut instrs = old.body.instrs.clone();
    instrs
        .iter_mut()
        .filter(|instr| old.input_of(instr).is_some() && instr.len() == 0)
        .for_each(make_constant);
    // A carry that the body reads is a result too, and may need further ones.
    let (mut body, mut inputs) = loop {
        let outputs = results.iter().map(|&result| old.body.outputs[result]).collect();
        let body = trimmed(Program { instrs: instrs.clone(), outputs, donations: Vec::new() });
        let read: BTreeSet<usize> = body.instrs.iter().filter_map(|instr| old.input_of(instr)).collect();
        let known = results.len();
        results.extend(read.range(..old.carries));
        if results.len() == known {
            break (body, read);
        }
    };
    inputs.extend(results.range(..old.carries));
    let inputs = Vec::from_iter(inputs);
    let kept_before = |input: usize| inputs.partition_point(|&kept| kept < input);
    for instr in &mut body.instrs {
        if let Some(input) = old.input_of(instr) {
            instr.slot = Some((old.arguments + kept_before(input)) as u32);
        }
    }
    let carries = kept_before(old.carries);
    let slices = kept_before(old.carries + old.slices) - carries;
    Trimmed { for_loop: ForLoop { body, carries, slices, ..*old }, inputs, results: Vec::from_iter(results) }
}
