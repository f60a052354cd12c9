//! Array literals. Only this crate can know that no array is an element.

use super::Element;

/// An element, or arrays of them nested to any depth.
#[diagnostic::on_unimplemented(message = "`{Self}` is neither an element nor nested arrays of elements")]
pub trait NestedArrays {
    type Element: Element;
    /// The same arrays with `()` for each element.
    type Lengths;

    fn append_to(self, values: &mut Vec<Self::Element>);
}

impl<T: Element> NestedArrays for T {
    type Element = T;
    type Lengths = ();

    fn append_to(self, values: &mut Vec<T>) {
        values.push(self);
    }
}

impl<A: NestedArrays, const N: usize> NestedArrays for [A; N] {
    type Element = A::Element;
    type Lengths = [A::Lengths; N];

    fn append_to(self, values: &mut Vec<A::Element>) {
        self.into_iter().for_each(|inner| inner.append_to(values));
    }
}
