//! The table between `Const<N>` and typenum's numbers, which stable Rust cannot compute.

use std::collections::BTreeSet;

use proc_macro2::{Literal, TokenStream};
use quote::quote;

/// Each row has the multiples of its step up to its end. The messages in `src/shape/` and `docs/shapes.md` repeat them.
const ROWS: [(usize, usize); 3] = [(1, 1025), (16, 8192), (128, 65536)];

fn typenum_of(size: usize) -> TokenStream {
    if size == 0 {
        return quote!(UTerm);
    }
    let high = typenum_of(size / 2);
    if size.is_multiple_of(2) { quote!(UInt<#high, B0>) } else { quote!(UInt<#high, B1>) }
}

pub fn expand() -> TokenStream {
    let sizes: BTreeSet<usize> = ROWS.iter().flat_map(|&(step, end)| (0..=end).step_by(step)).collect();
    let entry = |size: usize| {
        let number = typenum_of(size);
        let literal = Literal::usize_unsuffixed(size);
        let dim = if size == 1 { quote!(One) } else { quote!(Const<#literal>) };
        quote! {
            #[diagnostic::do_not_recommend]
            impl Evaluate for Const<#literal> { type Number = #number; }
            #[diagnostic::do_not_recommend]
            impl Spell for #number { type Dim = #dim; }
        }
    };
    sizes.into_iter().map(entry).collect()
}
