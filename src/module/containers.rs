//! `Module` for the standard containers.

use std::marker::PhantomData;

use super::{Module, Visitor};
use crate::shape::Size;
use crate::tensor::tensors::for_each_tuple;

#[diagnostic::do_not_recommend]
impl<M: Module> Module for [M] {
    fn visit(&self, visitor: &mut Visitor<'_>) {
        self.iter().enumerate().for_each(|(position, item)| visitor.child(position, item));
    }
}

#[diagnostic::do_not_recommend]
impl<M: Module, const N: usize> Module for [M; N] {
    fn visit(&self, visitor: &mut Visitor<'_>) {
        self[..].visit(visitor);
    }
}

#[diagnostic::do_not_recommend]
impl<M: Module> Module for Vec<M> {
    fn visit(&self, visitor: &mut Visitor<'_>) {
        self[..].visit(visitor);
    }
}

#[diagnostic::do_not_recommend]
impl<M: Module> Module for Option<M> {
    fn visit(&self, visitor: &mut Visitor<'_>) {
        if let Some(inner) = self {
            inner.visit(visitor);
        }
    }
}

#[diagnostic::do_not_recommend]
impl<M: Module + ?Sized> Module for Box<M> {
    fn visit(&self, visitor: &mut Visitor<'_>) {
        M::visit(self, visitor);
    }
}

macro_rules! tuple_of_modules {
    ($($position:tt $type:ident)*) => {
        #[diagnostic::do_not_recommend]
        impl<$($type: Module),*> Module for ($($type,)*) {
            fn visit(&self, visitor: &mut Visitor<'_>) {
                $(visitor.child($position, &self.$position);)*
            }
        }
    };
}
for_each_tuple!(tuple_of_modules);

/// What a model may hold that has nothing to visit.
macro_rules! empty_modules {
    ($([$($generics:tt)*] $type:ty),*) => {$(
        #[diagnostic::do_not_recommend]
        impl<$($generics)*> Module for $type {
            fn visit(&self, _: &mut Visitor<'_>) {}
        }
    )*};
}
empty_modules!([] (), [T: ?Sized] PhantomData<T>, [D] Size<D>);
