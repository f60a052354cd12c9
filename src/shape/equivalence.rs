//! Whether two formulas in named dims are spellings of one axis. They are tried on numbers that differ from name to name.

use super::describe::{Axis, Form, Operator};

const SEEDS: [u32; 2] = [0x811c_9dc5, 1];
const PRIME: u128 = (1 << 61) - 1;

/// Whether they have one size whenever their divisions leave no remainder, and their names come in one order.
pub const fn are_one_axis(a: &Axis, b: &Axis) -> bool {
    if let (Form::Dyn, Form::Dyn) = (a.form, b.form) {
        return true;
    }
    if let (Some(a), Some(b)) = (a.size, b.size) {
        return a == b;
    }
    let as_sizes = agree(size(a, SEEDS[0]), size(b, SEEDS[0])) && agree(size(a, SEEDS[1]), size(b, SEEDS[1]));
    let as_fractions = agree(fraction(a, SEEDS[0]), fraction(b, SEEDS[0]));
    (as_sizes || as_fractions) && keep_their_order(a, a, b)
}

const fn agree(a: Option<u128>, b: Option<u128>) -> bool {
    matches!((a, b), (Some(a), Some(b)) if a == b)
}

/// FNV-1a, which goes on from `state`.
const fn hash(mut state: u32, text: &str) -> u32 {
    let mut at = 0;
    while at < text.len() {
        state = (state ^ text.as_bytes()[at] as u32).wrapping_mul(0x0100_0193);
        at += 1;
    }
    state
}

/// Its size where each name has all the usual divisors. That settles windows, which round.
const fn size(axis: &Axis, seed: u32) -> Option<u128> {
    const DIVISORS: u128 = 256 * 9 * 5 * 7;
    match (axis.size, axis.form) {
        (Some(size), _) => Some(size as u128),
        (_, Form::Named { name, module }) => {
            Some(DIVISORS * (1 + hash(hash(seed, module), name) as u128 % 4093))
        }
        (_, Form::Arithmetic(operator, a, b)) => {
            // As in `named.rs`, the number in `size / 2` is taken for the usual one.
            let b =
                if let (Operator::Quot, Form::Dyn) = (operator, b.form) { Some(2) } else { size(b, seed) };
            let (Some(a), Some(b)) = (size(a, seed), b) else { return None };
            // Two different products would saturate to the same number.
            Some(if let Operator::Prod = operator {
                a.wrapping_mul(b)
            } else {
                operator.apply(a as usize, b as usize) as u128
            })
        }
        _ => None,
    }
}

/// Its value modulo a prime, where every division is exact. That settles quotients by anything.
const fn fraction(axis: &Axis, seed: u32) -> Option<u128> {
    match (axis.size, axis.form) {
        (Some(size), _) => Some(size as u128 % PRIME),
        (_, Form::Named { name, module }) => Some(hash(hash(seed, module), name) as u128),
        (_, Form::Arithmetic(operator, a, b)) => {
            let (Some(a), Some(b)) = (fraction(a, seed), fraction(b, seed)) else { return None };
            match operator {
                Operator::Sum => Some((a + b) % PRIME),
                Operator::Prod => Some(a * b % PRIME),
                Operator::Quot | Operator::QuotUp => Some(a * inverse(b) % PRIME),
                Operator::Windows(_) | Operator::Transposed(..) => None,
            }
        }
        _ => None,
    }
}

/// By Fermat's little theorem.
const fn inverse(mut power: u128) -> u128 {
    let mut inverse = 1;
    let mut exponent = PRIME - 2;
    while exponent > 0 {
        if exponent % 2 == 1 {
            inverse = inverse * power % PRIME;
        }
        power = power * power % PRIME;
        exponent /= 2;
    }
    inverse
}

/// Whether each pair of a name in `part` and another in `a` that both formulas have comes in the same order in them.
const fn keep_their_order(part: &Axis, a: &Axis, b: &Axis) -> bool {
    match part.form {
        Form::Arithmetic(_, left, right) => keep_their_order(left, a, b) && keep_their_order(right, a, b),
        Form::Named { .. } => stays_in_place(part, a, a, b),
        _ => true,
    }
}

const fn stays_in_place(name: &Axis, others: &Axis, a: &Axis, b: &Axis) -> bool {
    if let Form::Arithmetic(_, left, right) = others.form {
        return stays_in_place(name, left, a, b) && stays_in_place(name, right, a, b);
    }
    match [place(name, a), place(others, a), place(name, b), place(others, b)] {
        [Ok(name_in_a), Ok(other_in_a), Ok(name_in_b), Ok(other_in_b)] => {
            (name_in_a < other_in_a) == (name_in_b < other_in_b)
        }
        _ => true,
    }
}

/// How many names come before `name` in `formula`, or if it is not there, how many there are. Divisors do not count.
const fn place(name: &Axis, formula: &Axis) -> Result<usize, usize> {
    match formula.form {
        Form::Named { .. } if formula.is(name) => Ok(0),
        Form::Named { .. } => Err(1),
        Form::Arithmetic(Operator::Sum | Operator::Prod, left, right) => {
            match (place(name, left), place(name, right)) {
                (Ok(place), _) => Ok(place),
                (Err(before), Ok(place)) => Ok(before + place),
                (Err(before), Err(after)) => Err(before + after),
            }
        }
        Form::Arithmetic(_, left, _) => place(name, left),
        _ => Err(0),
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::dim;
    use crate::shape::{Const, Dim, Half, One, Prod, Quot, Sum, Window, Windows};

    dim!(A, B);

    fn same<X: Dim, Y: Dim>() -> bool {
        are_one_axis(X::AXIS, Y::AXIS)
    }

    #[test]
    fn formulas_of_one_size_are_one_axis() {
        assert!(same::<Prod<Quot<A, B>, B>, A>());
        assert!(same::<Prod<Const<100>, Quot<A, Const<100>>>, A>());
        assert!(same::<Quot<Prod<Const<3>, A>, Const<3>>, A>());
        assert!(same::<Sum<A, A>, Prod<Const<2>, A>>());
        assert!(same::<Prod<Prod<A, B>, Const<4>>, Prod<A, Prod<B, Const<4>>>>());
        assert!(same::<Windows<A, Const<3>, Window<2, 1>>, Half<A>>());
        assert!(same::<Const<1>, One>());
    }

    #[test]
    fn another_size_name_or_order_is_another_axis() {
        assert!(!same::<A, B>());
        assert!(!same::<Sum<A, One>, A>());
        assert!(!same::<Windows<A, Const<3>, Window>, A>());
        assert!(!same::<Prod<A, B>, Prod<B, A>>());
        assert!(!same::<Sum<Sum<A, One>, B>, Sum<B, Sum<A, One>>>());
        assert!(!same::<A, Const<4>>());
    }
}
