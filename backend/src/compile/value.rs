//! The compiler's working form: flat arrays that read each other through layouts. No views remain.

use smallvec::SmallVec;

use crate::ir::plan::{Access, Along, Buffer, Call, Home};
use crate::ir::{DType, Elementwise, Origin, Reduction};

pub(super) struct Value {
    pub kind: Kind,
    pub len: usize,
    pub dtype: DType,
    pub origin: Origin,
    /// See `Buffer`.
    pub is_weights: bool,
}

pub(super) enum Kind {
    Input(usize),
    Const(u64),
    Scalar(usize),
    Iota,
    /// With `None`, a copy.
    Map(Option<Elementwise>, SmallVec<[Access; 2]>),
    Reduce {
        op: Reduction,
        along: Along,
        cols: usize,
        source: Access,
    },
    /// Written part by part, in order.
    Assembled(Vec<Part>),
    /// The first output of a call.
    Call(Call),
    /// A further output of the call that this value makes.
    OutputOf(usize),
    /// The memory of this value, under a name that nothing is fused through.
    Fence(usize),
}

pub(super) struct Part {
    pub source: Access,
    pub destination: Access,
    /// Whether to add to what is there.
    pub add: bool,
}

impl Value {
    pub fn sources(&self) -> SmallVec<[&Access; 3]> {
        match &self.kind {
            Kind::Map(_, sources) => sources.iter().collect(),
            Kind::Reduce { source, .. } => smallvec::smallvec![source],
            Kind::Assembled(parts) => parts.iter().map(|part| &part.source).collect(),
            Kind::Call(call) => call.inputs.iter().collect(),
            _ => SmallVec::new(),
        }
    }

    /// Whether a loop can produce any element of it from nothing.
    pub fn is_generated(&self) -> bool {
        matches!(self.kind, Kind::Const(_) | Kind::Scalar(_) | Kind::Iota)
    }

    pub fn is_heavy(&self) -> bool {
        matches!(&self.kind, Kind::Call(call) if call.routine.is_heavy())
    }
}

/// Values in the order of the program. A value's position is also the number of its buffer.
#[derive(Default)]
pub(super) struct Lowered {
    pub values: Vec<Value>,
    pub outputs: Vec<Access>,
}

impl Lowered {
    /// Whether element `i` of the access is element `i` of the value, so that both can share a loop.
    pub fn is_aligned(&self, access: &Access) -> bool {
        access.is_whole(self.values[access.buffer].len)
    }

    pub fn unfenced(&self, access: &Access) -> Access {
        match self.values[access.buffer].kind {
            Kind::Fence(buffer) => Access { buffer, ..access.clone() },
            _ => access.clone(),
        }
    }

    pub fn buffers(&self) -> Vec<Buffer> {
        let home = |value: &Value| match value.kind {
            Kind::Input(slot) => Home::Input(slot),
            Kind::Iota => Home::Iota,
            _ => Home::Nowhere,
        };
        self.values
            .iter()
            .map(|value| Buffer {
                dtype: value.dtype,
                len: value.len,
                home: home(value),
                is_weights: value.is_weights,
            })
            .collect()
    }
}
