//! Turns a program into a plan. Each pass maps data to data and takes time linear in the program.

mod autocast;
mod casts;
mod for_loop;
mod fuse;
mod hoist;
mod images;
mod layers;
mod lower;
mod memory;
mod padding;
mod roots;
mod simplify;
mod statistics;
mod tile;
mod value;
mod weight_casts;

pub(crate) use autocast::{Hardware, autocast};
pub(crate) use for_loop::{compile_body, input_layout};
pub(crate) use statistics::share_statistics;
pub(crate) use weight_casts::{WeightCast, WeightCasts, split_off_weight_casts};

use crate::error::Result;
use crate::ir::plan::Plan;
use crate::ir::{Program, Target};

/// `program` holds only the composites that `target` has kernels for.
pub(crate) fn compile(program: Program, target: Target) -> Result<Plan> {
    let donations = program.donations.clone();
    planned(lowered(program, target), &donations, target)
}

fn lowered(program: Program, target: Target) -> value::Lowered {
    let program = if target.optimize { simplify::simplify(program).verified("simplify") } else { program };
    lower::lower(&program, target)
}

fn planned(lowered: value::Lowered, donations: &[(usize, usize)], target: Target) -> Result<Plan> {
    let roots = roots::choose(&lowered, target);
    let mut kernels = fuse::fuse(&lowered, &roots, target);
    let buffers = lowered.buffers();
    if target.optimize && target.shares_launches {
        kernels = hoist::hoist(kernels, &buffers);
    }
    if target.optimize {
        kernels = tile::merge(kernels, &buffers, target.costs);
    }
    let outputs = lowered.outputs.iter().map(|output| lowered.unfenced(output)).collect();
    memory::plan(kernels, buffers, outputs, donations, target)
}
