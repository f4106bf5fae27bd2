//! The shapes and types of the tensors that an operator was called with.

use serde_json::Value as Json;

use crate::trace::activity::{Args, Name, Value, operator};

/// An operator's inputs as its args spell them. Both fields are JSON lists, in PyTorch's profiler
/// and in our own traces.
#[derive(Clone, PartialEq, Eq, Hash)]
pub struct OperatorInputs {
    shapes: Name,
    types: Option<Name>,
}

/// The size of a tensor in each dimension. It is `None` for a tensor that has no single shape, and
/// for a list of tensors.
pub type Shape = Option<Vec<u64>>;

impl OperatorInputs {
    #[inline]
    pub fn from_args(args: &Args) -> Option<Self> {
        let text = |our_name, pytorchs_name| match args
            .get(our_name)
            .or_else(|| args.get(pytorchs_name))?
        {
            Value::Text(text) => Some(text.clone()),
            _ => None,
        };
        let shapes = text(operator::SHAPES, "Input Dims")?;
        Some(Self { shapes, types: text(operator::TYPES, "Input type") })
    }

    /// Returns the shapes and the types of the tensors. PyTorch's profiler lists other inputs too,
    /// which are left out.
    pub fn tensors(&self) -> (Vec<Shape>, Vec<String>) {
        let shapes: Vec<Json> = serde_json::from_str(&self.shapes).unwrap_or_default();
        let types = self.types.as_deref().unwrap_or_default().trim_matches(['[', ']']).split(',');
        let types = types.map(|name| name.trim().trim_matches('"'));
        let is_tensor =
            |name: &str| self.types.is_none() || !(name.is_empty() || name.starts_with("Scalar"));
        let inputs = shapes.into_iter().zip(types.chain(std::iter::repeat("")));
        inputs
            .filter(|(_, name)| is_tensor(name))
            .map(|(shape, name)| (parse_shape(&shape), name.replace("c10::", "").to_lowercase()))
            .unzip()
    }
}

/// A file that went through a data frame spells sizes as floats or as text, so both are accepted.
fn parse_shape(shape: &Json) -> Shape {
    let number = |size: &Json| size.as_f64().or_else(|| size.as_str()?.parse().ok());
    shape.as_array()?.iter().map(|size| Some(number(size)? as u64)).collect()
}
