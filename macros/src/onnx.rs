//! `onnx!`: a model with a typed `forward`, from the signature of an ONNX file.

use std::collections::BTreeSet;
use std::path::Path;

use proc_macro2::{Span, TokenStream};
use prost::Message;
use quote::{ToTokens, quote};
use syn::parse::{Parse, ParseStream};
use syn::{Error, Ident, LitStr, Result, Token, Visibility};

use crate::module::library;

/// The parts of ONNX's schema that hold a signature. The rest of a file is passed over.
mod proto {
    use prost::Message;

    #[derive(Message)]
    pub struct Model {
        #[prost(message, optional, tag = "7")]
        pub graph: Option<Graph>,
    }

    #[derive(Message)]
    pub struct Graph {
        #[prost(message, repeated, tag = "5")]
        pub initializers: Vec<Initializer>,
        #[prost(message, repeated, tag = "11")]
        pub inputs: Vec<Port>,
        #[prost(message, repeated, tag = "12")]
        pub outputs: Vec<Port>,
    }

    #[derive(Message)]
    pub struct Initializer {
        #[prost(string, tag = "8")]
        pub name: String,
    }

    #[derive(Message)]
    pub struct Port {
        #[prost(string, tag = "1")]
        pub name: String,
        #[prost(message, optional, tag = "2")]
        pub kind: Option<Kind>,
    }

    #[derive(Message)]
    pub struct Kind {
        #[prost(message, optional, tag = "1")]
        pub tensor: Option<Tensor>,
    }

    #[derive(Message)]
    pub struct Tensor {
        #[prost(int32, tag = "1")]
        pub element_type: i32,
        #[prost(message, optional, tag = "2")]
        pub shape: Option<Shape>,
    }

    #[derive(Message)]
    pub struct Shape {
        #[prost(message, repeated, tag = "1")]
        pub axes: Vec<Axis>,
    }

    #[derive(Message)]
    pub struct Axis {
        #[prost(int64, optional, tag = "1")]
        pub size: Option<i64>,
        #[prost(string, tag = "2")]
        pub name: String,
    }
}

/// `"path"`, or `pub mod name = "path"`.
pub struct Call {
    module: Option<(Visibility, Ident)>,
    path: LitStr,
}

impl Parse for Call {
    fn parse(input: ParseStream) -> Result<Self> {
        let mut module = None;
        if !input.peek(LitStr) {
            let visibility = input.parse()?;
            input.parse::<Token![mod]>()?;
            module = Some((visibility, input.parse()?));
            input.parse::<Token![=]>()?;
        }
        Ok(Self { module, path: input.parse()? })
    }
}

fn words(name: &str) -> impl Iterator<Item = &str> {
    name.split(|letter: char| !letter.is_ascii_alphanumeric()).filter(|word| !word.is_empty())
}

/// `wanted`, or with as many `_` after it as make it new. `first` goes before one that could not begin a name.
fn unique(wanted: String, first: &str, taken: &mut BTreeSet<String>) -> Ident {
    let mut name = if wanted.starts_with(|letter: char| letter.is_ascii_alphabetic()) {
        wanted
    } else {
        format!("{first}{wanted}")
    };
    while syn::parse_str::<Ident>(&name).is_err() || name == "gen" || !taken.insert(name.clone()) {
        name.push('_');
    }
    Ident::new(&name, Span::call_site())
}

fn snake_case(name: &str, taken: &mut BTreeSet<String>) -> Ident {
    unique(words(name).collect::<Vec<_>>().join("_").to_ascii_lowercase(), "value", taken)
}

/// The named dims of one signature.
struct Dims {
    named: Vec<(String, Ident)>,
    taken: BTreeSet<String>,
}

impl Dims {
    fn of(&mut self, name: &str) -> Ident {
        if let Some((_, dim)) = self.named.iter().find(|(known, _)| known == name) {
            return dim.clone();
        }
        let capitalized = words(name).map(|word| word[..1].to_ascii_uppercase() + &word[1..]).collect();
        let dim = unique(capitalized, "Size", &mut self.taken);
        self.named.push((name.to_owned(), dim.clone()));
        dim
    }

    /// Its shape and its element type, as the arguments of `Tensor`.
    fn tensor(
        &mut self,
        port: &proto::Port,
        library: &TokenStream,
    ) -> std::result::Result<TokenStream, String> {
        let tensor = port.kind.as_ref().and_then(|kind| kind.tensor.as_ref());
        let tensor = tensor.ok_or_else(|| format!("`{}` is no tensor", port.name))?;
        let element = match tensor.element_type {
            // Tensors of f32 and i32 also hold the narrower types that have no Rust type here.
            1 | 17..=20 | 23 | 24 => quote!(f32),
            2 => quote!(u8),
            3..=6 | 21 | 22 | 25 | 26 => quote!(i32),
            7 => quote!(i64),
            9 => quote!(bool),
            10 => quote!(#library::f16),
            11 => quote!(f64),
            12 => quote!(u32),
            13 => quote!(u64),
            16 => quote!(#library::bf16),
            other => {
                return Err(format!(
                    "`{}` has the element type {other}, which is not implemented",
                    port.name
                ));
            }
        };
        let Some(shape) = &tensor.shape else { return Ok(quote!(#library::shape::Any, #element)) };
        let axes =
            shape.axes.iter().map(|axis| match axis.size.and_then(|size| usize::try_from(size).ok()) {
                Some(size) => proc_macro2::Literal::usize_unsuffixed(size).into_token_stream(),
                None if axis.name.is_empty() || axis.name == "?" => quote!(#library::shape::Dyn),
                None => self.of(&axis.name).into_token_stream(),
            });
        Ok(quote!(#library::shape![#(#axes),*], #element))
    }
}

pub fn expand(call: &Call) -> Result<TokenStream> {
    let path = Path::new(&std::env::var_os("CARGO_MANIFEST_DIR").unwrap_or_default()).join(call.path.value());
    let refusal = |problem: String| Error::new(call.path.span(), format!("{}: {problem}", call.path.value()));
    let bytes =
        std::fs::read(&path).map_err(|error| refusal(format!("it cannot be read: {}", error.kind())))?;
    let graph = proto::Model::decode(&bytes[..]).ok().and_then(|model| model.graph);
    let mut graph = graph.ok_or_else(|| refusal("it is no ONNX file".to_owned()))?;
    let stored: BTreeSet<&String> = graph.initializers.iter().map(|tensor| &tensor.name).collect();
    graph.inputs.retain(|input| !stored.contains(&input.name));

    let library = library();
    let mut dims = Dims { named: Vec::new(), taken: ["Model", "Outputs"].map(String::from).into() };
    let mut side = |ports: &[proto::Port]| -> Result<(Vec<Ident>, Vec<TokenStream>)> {
        let taken = &mut BTreeSet::new();
        ports
            .iter()
            .map(|port| Ok((snake_case(&port.name, taken), dims.tensor(port, &library).map_err(refusal)?)))
            .collect()
    };
    let (inputs, input_types) = side(&graph.inputs)?;
    let (outputs, output_types) = side(&graph.outputs)?;
    let [input_names, output_names] =
        [&graph.inputs, &graph.outputs].map(|ports| Vec::from_iter(ports.iter().map(|port| &port.name)));
    let (dim_docs, dims): (Vec<_>, Vec<_>) =
        dims.named.iter().map(|(name, dim)| (format!("The file's size `{name}`."), dim)).unzip();
    let positions = 0..outputs.len();
    let (visibility, name) = call.module.clone().unwrap_or_else(|| {
        (
            Visibility::Inherited,
            snake_case(&path.file_stem().unwrap_or_default().to_string_lossy(), &mut BTreeSet::new()),
        )
    });
    let (relative, absolute) = (&call.path, path.to_string_lossy());
    Ok(quote! {
        #[doc = concat!("The model in `", #relative, "`.")]
        #[allow(dead_code, non_camel_case_types, clippy::too_many_arguments)]
        #visibility mod #name {
            // So that a change of the file builds this again. It is no part of the program.
            const _: () = _ = ::core::include_bytes!(#absolute);

            #(#library::dim!(#[doc = #dim_docs] pub #dims);)*

            /// What the model gives.
            #[derive(Clone, Debug)]
            pub struct Outputs {
                #(#[doc = concat!("`", #output_names, "`")] pub #outputs: #library::Tensor<#output_types>,)*
            }

            /// The model, whose inputs the compiler checks.
            #[derive(Clone, Debug)]
            pub struct Model(#library::onnx::Model);

            impl #library::Module for Model {
                fn visit(&self, visitor: &mut #library::Visitor<'_>) {
                    #library::Module::visit(&self.0, visitor);
                }
            }

            impl Model {
                /// Reads the file, or another with the same signature.
                pub fn open(path: impl ::core::convert::AsRef<::std::path::Path>) -> #library::Result<Self> {
                    Self::open_with(path, &#library::onnx::Operators::new())
                }

                /// The same with operators of one's own.
                pub fn open_with(
                    path: impl ::core::convert::AsRef<::std::path::Path>,
                    operators: &#library::onnx::Operators,
                ) -> #library::Result<Self> {
                    Self::checked(#library::onnx::Model::open_with(path, operators)?)
                }

                /// Such a file in memory, as from `include_bytes!`. `name` stands for its path in messages.
                pub fn from_bytes(
                    name: &str,
                    bytes: impl ::core::convert::Into<::std::borrow::Cow<'static, [u8]>>,
                ) -> #library::Result<Self> {
                    Self::from_bytes_with(name, bytes, &#library::onnx::Operators::new())
                }

                /// The same with operators of one's own.
                pub fn from_bytes_with(
                    name: &str,
                    bytes: impl ::core::convert::Into<::std::borrow::Cow<'static, [u8]>>,
                    operators: &#library::onnx::Operators,
                ) -> #library::Result<Self> {
                    Self::checked(#library::onnx::Model::from_bytes_with(name, bytes, operators)?)
                }

                fn checked(model: #library::onnx::Model) -> #library::Result<Self> {
                    #library::onnx::__expect(model, &[#(#input_names),*], &[#(#output_names),*]).map(Self)
                }

                /// Makes its random operators draw from `rng`, so that a run can be repeated.
                pub fn seed(&mut self, rng: &mut #library::Rng) {
                    self.0.seed(rng);
                }

                /// Builds the outputs. It fails if sizes of one name differ.
                pub fn forward(&self, #(#inputs: &impl #library::TensorOf<#input_types>),*) -> #library::Result<Outputs> {
                    let __outputs = self.0.forward(&[#(#library::TensorOf::tensor(#inputs).clone().into()),*])?;
                    ::core::result::Result::Ok(Outputs { #(#outputs: __outputs[#positions].typed()?,)* })
                }
            }
        }
    })
}
