//! Makes a `ForLoop` of the graph of one step, and that graph again of a `ForLoop`.
//!
//! In the graph, every value of the body is one of the op's stacked results. So a gradient can ask later for those that it
//! needs, without a second forward pass. `trim` drops the others before a plan is compiled.

mod hoist;
mod random;
mod trim;

use std::sync::Arc;

pub(super) use hoist::hoisted;
pub(super) use random::require_no_noise_of_a_step;
use random::{OpenStep, drawn_keys};
use rustc_hash::FxHashMap;
use smallvec::SmallVec;
pub(super) use trim::trimmed;

use super::custom::Attachment;
use super::{Key, Node, Visit, sites, walk};
use crate::backend::{Bindings, HostKernel};
use crate::ir::{Arg, ForLoop, Instr, Op, Origin, Program, Site, Strides};

/// A value that each step hands to the next.
pub(crate) struct Carry {
    pub first: Node,
    /// The placeholder by which a step reads it.
    pub current: Node,
    pub next: Node,
}

/// A tensor `[steps, ..]`, and the node of the step's graph that stands for one slice of it.
pub(crate) struct Sliced {
    pub all: Node,
    pub one: Node,
}

impl Sliced {
    pub fn new(all: Node) -> Self {
        Self { one: all.placeholder_for_row(), all }
    }
}

/// The graph of one step, and how it is to be repeated.
pub(crate) struct StepGraph {
    /// Older nodes are the same in every step, apart from the carries and the slices.
    pub start: u64,
    pub steps: usize,
    pub is_reversed: bool,
    pub carries: Vec<Carry>,
    pub slices: Vec<Sliced>,
    /// The values to stack.
    pub outputs: Vec<Node>,
}

/// What the nodes of a body have beside their instructions. It holds no node.
#[derive(Default)]
pub(super) struct Body {
    /// One for each instruction.
    extras: Vec<Extras>,
    /// One for each slot of a run-time argument.
    arguments: Vec<Argument>,
}

#[derive(Default)]
struct Extras {
    /// The mark of a recomputation is here a position in the body.
    arg: Option<Arg>,
    attachment: Option<Attachment>,
    site: Option<Site>,
}

#[derive(Clone)]
enum Argument {
    Plain(Arg),
    Kernel(HostKernel),
}

/// What a `ForLoop` has in its own slot, which only tells where its body's arguments end.
const END: Arg = Arg::Bits(0);

impl Body {
    /// Gives a run the body's arguments, and returns the op's slot.
    pub fn bind(&self, bindings: &mut Bindings) -> u32 {
        for argument in &self.arguments {
            match argument {
                Argument::Plain(arg) => bindings.push(*arg, None),
                Argument::Kernel(kernel) => bindings.push_kernel(kernel.clone()),
            };
        }
        bindings.push(END, None)
    }

    /// The arguments that are numbers, such as the starts of slices.
    fn numbers(&self) -> impl Iterator<Item = u64> {
        self.arguments.iter().filter_map(|argument| match argument {
            Argument::Plain(Arg::Bits(bits)) => Some(*bits),
            _ => None,
        })
    }

    /// Notes `node`, which has `arg`, as that of the next instruction. Returns its slot.
    fn add(&mut self, node: &Node, arg: Option<Arg>, site: Option<Site>) -> Option<u32> {
        let attachment = node.attachment().filter(|it| !matches!(it, Attachment::Mean(_))).cloned();
        let argument = match &attachment {
            Some(Attachment::Kernel(kernel)) => Some(Argument::Kernel(kernel.clone())),
            Some(Attachment::Body(inner)) => {
                self.arguments.extend_from_slice(&inner.arguments);
                Some(Argument::Plain(END))
            }
            _ => arg.map(Argument::Plain),
        };
        self.extras.push(Extras { arg, attachment, site });
        self.arguments.push(argument?);
        Some(self.arguments.len() as u32 - 1)
    }
}

/// Where a node under a step's results is computed.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Place {
    /// Before the loop, for other such nodes alone.
    Outside,
    /// Before the loop, which reads it.
    Invariant,
    /// It is this carry or slice.
    Given(usize),
    Inside,
}

impl StepGraph {
    /// Runs `step` once, on placeholders for the `carries` and for a slice of each of `sequences`. It gives the next
    /// carries, and the outputs. Whatever it draws at random differs from step to step.
    pub fn of(
        steps: usize,
        carries: &[Node],
        sequences: &[Node],
        step: impl FnOnce(&[Node], &[Node]) -> (Vec<Node>, Vec<Node>),
    ) -> Self {
        let current: Vec<Node> = carries.iter().map(Node::placeholder).collect();
        let mut slices: Vec<Sliced> = sequences.iter().cloned().map(Sliced::new).collect();
        let start = Node::fresh_id();
        let open = OpenStep::since(start);
        let (next, outputs) =
            step(&current, &slices.iter().map(|slice| slice.one.clone()).collect::<Vec<_>>());
        drop(open);
        // The keys of all steps are a random tensor themselves, so a `vmap` or a loop around this one draws them anew.
        for half in drawn_keys(&next.iter().chain(&outputs).collect::<Vec<_>>(), start) {
            slices.push(Sliced { all: Key::first_round(&[steps], &half), one: half });
        }
        let carries = carries.iter().cloned().zip(current).zip(next);
        let carries = carries.map(|((first, current), next)| Carry { first, current, next }).collect();
        Self { start, steps, is_reversed: false, carries, slices, outputs }
    }

    /// The last carries, and the stacked outputs. There is a carry or a slice.
    pub fn repeated(self, site: Option<Site>) -> (Vec<Node>, Vec<Node>) {
        if self.steps == 0 {
            let empty = |output: &Node| Node::constant(0.0, &[&[0], output.shape()].concat(), output.dtype());
            let stacked = self.outputs.iter().map(empty).collect();
            return (self.carries.into_iter().map(|carry| carry.first).collect(), stacked);
        }
        let (tuple, positions) = self.tuple();
        tuple.note_site(site);
        let carries = self.carries.len();
        let last = (0..carries).map(|index| tuple.output(index)).collect();
        (last, positions[carries..].iter().map(|&position| tuple.stacked(position)).collect())
    }

    /// The op, and the positions in its body of the next carries and the outputs.
    fn tuple(&self) -> (Node, Vec<usize>) {
        let given =
            self.carries.iter().map(|carry| &carry.current).chain(self.slices.iter().map(|it| &it.one));
        let given: FxHashMap<u64, usize> = given.map(Node::id).zip(0..).collect();
        let roots: Vec<&Node> = self.carries.iter().map(|carry| &carry.next).chain(&self.outputs).collect();
        let (visits, roots) =
            walk(&roots, |node, _| node.id() > self.start && !given.contains_key(&node.id()));

        let mut inputs: Vec<&Node> = self.carries.iter().map(|carry| &carry.first).collect();
        inputs.extend(self.slices.iter().map(|slice| &slice.all));
        let (mut body, mut instrs) = (Body::default(), Vec::<Instr>::new());
        // For each visit, the position of its instruction, or of the next one if it has none.
        let mut positions = Vec::with_capacity(visits.len());
        for ((visit, place), site) in visits.iter().zip(places(&visits, &roots, &given)).zip(sites(&visits)) {
            positions.push(instrs.len());
            let input = match place {
                Place::Outside => continue,
                Place::Given(input) => input,
                Place::Invariant => {
                    inputs.push(&visit.node);
                    inputs.len() - 1
                }
                Place::Inside => {
                    let mut arg = visit.node.arg();
                    if let (Op::Recompute, Some(mark)) = (visit.node.op(), arg) {
                        let first = visits.partition_point(|visit| visit.node.id() < mark.bits());
                        arg = Some(Arg::Bits(positions[first] as u64));
                    }
                    let mut instr = visit.to_instr(body.add(&visit.node, arg, site), Origin(0));
                    instr.inputs.iter_mut().for_each(|input| *input = positions[*input as usize] as u32);
                    instrs.push(instr);
                    continue;
                }
            };
            body.extras.push(Extras::default());
            let instr = visit.to_instr(Some(input as u32), Origin(0));
            instrs.push(Instr { op: Op::Input(Strides::new()), inputs: SmallVec::new(), ..instr });
        }
        let arguments = body.arguments.len();
        for instr in instrs.iter_mut().filter(|instr| matches!(instr.op, Op::Input(_))) {
            instr.slot = Some((arguments + instr.slot()) as u32);
        }

        let roots: Vec<usize> = roots.into_iter().map(|root| positions[root]).collect();
        let outputs = roots[..self.carries.len()].iter().copied().chain(0..instrs.len()).collect();
        let op = ForLoop {
            body: Program { instrs, outputs, donations: Vec::new() },
            steps: self.steps,
            is_reversed: self.is_reversed,
            carries: self.carries.len(),
            slices: self.slices.len(),
            arguments,
        };
        let tuple = Node::new(Op::ForLoop(Arc::new(op)), &inputs);
        (tuple.with_attachment(Attachment::Body(Arc::new(body))), roots)
    }
}

/// That of each visit. `given` has the carries and the slices by their ids.
fn places(visits: &[Visit], roots: &[usize], given: &FxHashMap<u64, usize>) -> Vec<Place> {
    let mut places = Vec::<Place>::with_capacity(visits.len());
    for visit in visits {
        let varies = visit.inputs().any(|input| places[input] != Place::Outside);
        places.push(match given.get(&visit.node.id()) {
            Some(&input) => Place::Given(input),
            None if varies => Place::Inside,
            None => Place::Outside,
        });
    }
    let inside = visits.iter().zip(&places).filter(|(_, place)| **place == Place::Inside);
    let read: Vec<usize> =
        inside.flat_map(|(visit, _)| visit.inputs()).chain(roots.iter().copied()).collect();
    for at in read {
        if places[at] == Place::Outside {
            // A kernel makes these in registers.
            let is_generated = matches!(visits[at].node.op(), Op::Const(_) | Op::Iota);
            places[at] = if is_generated { Place::Inside } else { Place::Invariant };
        }
    }
    places
}

impl Node {
    pub(super) fn body(&self) -> Option<&Body> {
        if let Attachment::Body(body) = self.attachment()? { Some(body) } else { None }
    }

    /// For a `ForLoop`, the run-time numbers of its body. Any other node has none.
    pub fn numbers_in_body(&self) -> impl Iterator<Item = u64> {
        self.body().into_iter().flat_map(Body::numbers)
    }

    /// For a `ForLoop`: the line that built the instruction at `position` of its body.
    pub fn site_in_body(&self, position: usize) -> Option<Site> {
        self.body()?.extras[position].site
    }

    /// Whether it calls a user's function on the host.
    pub fn has_host_kernel(&self) -> bool {
        let is_kernel = |argument: &Argument| matches!(argument, Argument::Kernel(_));
        *self.op() == Op::Host || self.body().is_some_and(|body| body.arguments.iter().any(is_kernel))
    }

    /// For a `ForLoop`.
    pub fn for_loop(&self) -> &ForLoop {
        let Op::ForLoop(for_loop) = self.op() else { unreachable!("{} has no body", self.op().name()) };
        for_loop
    }

    /// For a `ForLoop`: what the instruction at `position` of its body gives in each step.
    pub fn stacked(&self, position: usize) -> Self {
        self.output(self.for_loop().carries + position)
    }

    /// For a `ForLoop`: one step, built on `inputs`. It has a node for each instruction of the body.
    pub fn one_step(&self, inputs: &[Self]) -> Vec<Self> {
        let (for_loop, body) = (self.for_loop(), self.body().expect("a for loop has its body"));
        let mut nodes = Vec::<Self>::with_capacity(body.extras.len());
        // For each instruction, an id below that of its node.
        let mut starts = Vec::with_capacity(body.extras.len());
        for (instr, extras) in for_loop.body.instrs.iter().zip(&body.extras) {
            starts.push(Self::fresh_id());
            if let Some(input) = for_loop.input_of(instr) {
                nodes.push(inputs[input].clone());
                continue;
            }
            let arg = match (&instr.op, extras.arg) {
                (Op::Recompute, Some(mark)) => Some(Arg::Bits(starts[mark.bits() as usize])),
                (_, arg) => arg,
            };
            let operands: Vec<&Self> = instr.inputs().map(|input| &nodes[input]).collect();
            let mut node = Self::stated(instr.op.clone(), &operands, &instr.shape, instr.dtype, arg);
            node.note_site(extras.site);
            if let Some(attachment) = &extras.attachment {
                node = node.with_attachment(attachment.clone());
            }
            nodes.push(node);
        }
        nodes
    }
}
