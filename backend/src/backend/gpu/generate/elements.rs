//! Constants and elementwise primitives as expressions. The prelude has a type by the name of each `DType`.

use crate::ir::{Binary, DType, Elementwise, Scalar, Unary};

/// The value as `from_bits` takes it.
pub(in crate::backend::gpu) fn bits(value: Scalar, dtype: DType) -> u64 {
    match dtype.wide() {
        DType::F32 => (value.cast(dtype).to_f64() as f32).to_bits().into(),
        _ => value.encode(dtype),
    }
}

pub(super) fn from_bits(bits: &str, dtype: DType) -> String {
    match dtype.wide() {
        DType::F32 => format!("({dtype})__uint_as_float((u32){bits})"),
        DType::F64 => format!("__longlong_as_double((i64){bits})"),
        _ => format!("({dtype}){bits}"),
    }
}

pub(super) fn constant(value: Scalar, dtype: DType) -> String {
    from_bits(&format!("{:#x}ull", bits(value, dtype)), dtype)
}

/// In a type that C++ has arithmetic for.
pub(super) fn widened(value: &str, dtype: DType) -> String {
    if matches!(dtype, DType::F16 | DType::BF16) { format!("(f32){value}") } else { value.to_owned() }
}

/// `op` of variables of the type `from`, as a `to`. The condition of a selection is a bool.
pub(super) fn apply(op: Elementwise, args: &[&str], from: DType, to: DType) -> String {
    let wide = |at: usize| widened(args[at], from);
    let result = match op {
        Elementwise::Select => return format!("{} ? {} : {}", args[0], args[1], args[2]),
        Elementwise::Cast => cast(&wide(0), from, to),
        Elementwise::Unary(op) => unary(op, &wide(0), from),
        Elementwise::Binary(op) => binary(op, &wide(0), &wide(1), from),
    };
    format!("({to})({result})")
}

/// The same by the hardware's quick instruction, if `op` has one.
pub(super) fn approximation(op: Elementwise, args: &[&str], dtype: DType) -> Option<String> {
    match (op, dtype) {
        (Elementwise::Unary(Unary::Exp), DType::F32) => Some(format!("quick_exp({})", args[0])),
        (Elementwise::Binary(Binary::Max), DType::F32) => {
            Some(format!("quick_max({}, {})", args[0], args[1]))
        }
        (Elementwise::Binary(Binary::Div), DType::F32) => {
            Some(format!("__fdividef({}, {})", args[0], args[1]))
        }
        _ => None,
    }
}

/// `op` as a function of two values.
pub(super) fn combiner(op: Binary, dtype: DType) -> String {
    format!("[]({dtype} a, {dtype} b) {{ return {}; }}", combine(op, "a", "b", dtype))
}

pub(super) fn combine(op: Binary, a: &str, b: &str, dtype: DType) -> String {
    apply(Elementwise::Binary(op), &[a, b], dtype, dtype)
}

fn cast(x: &str, from: DType, to: DType) -> String {
    match to {
        DType::Bool => format!("{x} != 0"),
        DType::F16 | DType::BF16 => format!("(f32){x}"),
        _ if from.is_float() && !to.is_float() => {
            let [least, most] = [f64::MIN, f64::MAX].map(|end| constant(Scalar::Float(end), to));
            format!("saturated({x}, {least}, {most})")
        }
        _ => x.to_owned(),
    }
}

/// Signed overflow is undefined in C++, so integers are computed without a sign.
fn unsigned(x: &str, dtype: DType) -> String {
    format!("({}){x}", if dtype.size() == 8 { DType::U64 } else { DType::U32 })
}

fn function(name: &str, args: &str, dtype: DType) -> String {
    format!("{name}{}({args})", if dtype == DType::F64 { "" } else { "f" })
}

fn is_signed(dtype: DType) -> bool {
    matches!(dtype, DType::I32 | DType::I64)
}

fn unary(op: Unary, x: &str, dtype: DType) -> String {
    match op {
        Unary::Neg if dtype.is_float() => format!("-{x}"),
        Unary::Neg => format!("0u - {}", unsigned(x, dtype)),
        Unary::Abs if dtype.is_float() => function("fabs", x, dtype),
        Unary::Abs if is_signed(dtype) => format!("{x} < 0 ? 0u - {0} : {0}", unsigned(x, dtype)),
        Unary::Abs => x.to_owned(),
        Unary::Round => function("rint", x, dtype),
        Unary::Exp
        | Unary::Log
        | Unary::Log1p
        | Unary::Sqrt
        | Unary::Sin
        | Unary::Cos
        | Unary::Tanh
        | Unary::Erf
        | Unary::Floor => function(&Elementwise::Unary(op).name(), x, dtype),
    }
}

fn binary(op: Binary, a: &str, b: &str, dtype: DType) -> String {
    let wrapping = |sign: &str| match dtype.is_float() {
        true => format!("{a} {sign} {b}"),
        false => format!("{} {sign} {}", unsigned(a, dtype), unsigned(b, dtype)),
    };
    match op {
        Binary::Add => wrapping("+"),
        Binary::Sub => wrapping("-"),
        Binary::Mul => wrapping("*"),
        Binary::Div if dtype.is_float() => format!("{a} / {b}"),
        Binary::Div if is_signed(dtype) => {
            format!("{b} == 0 ? 0 : {b} == -1 ? ({dtype})({}) : {a} / {b}", unary(Unary::Neg, a, dtype))
        }
        Binary::Div => format!("{b} == 0 ? 0 : {a} / {b}"),
        Binary::Rem if dtype.is_float() => function("fmod", &format!("{a}, {b}"), dtype),
        Binary::Rem if is_signed(dtype) => format!("{b} == 0 || {b} == -1 ? 0 : {a} % {b}"),
        Binary::Rem => format!("{b} == 0 ? 0 : {a} % {b}"),
        Binary::Pow => function("pow", &format!("{a}, {b}"), dtype),
        Binary::Atan2 => function("atan2", &format!("{a}, {b}"), dtype),
        Binary::Max => format!("larger({a}, {b})"),
        Binary::Min => format!("smaller({a}, {b})"),
        Binary::Eq => format!("{a} == {b}"),
        Binary::Ne => format!("{a} != {b}"),
        Binary::Lt => format!("{a} < {b}"),
        Binary::Le => format!("{a} <= {b}"),
        Binary::Hash => {
            let rounds = Binary::SCRAMBLE_ROUNDS
                .map(|(shift, factor)| format!("x = (x ^ (x >> {shift})) * {factor}u;"));
            format!("[](u32 x) {{ {} return x ^ (x >> 16); }}({a} ^ {b})", rounds.join(" "))
        }
    }
}
