//! Operators by the shapes of their inputs, and how fast the matrix products among them ran.

use std::cmp::Reverse;
use std::collections::BTreeMap;

use serde::Serialize;

use crate::analysis::totals::sums::{Digest, Sum};
use crate::trace::activity::{Args, Name, Nanos, Value, operator};

/// An operator's args, as its trace spells them.
#[derive(Clone, PartialEq, Eq, Hash)]
pub struct Inputs {
    shapes: Name,
    types: Option<Name>,
}

#[derive(Debug, Serialize)]
pub struct ShapeTotal {
    /// None for a tensor that has no one shape, and for a list of tensors.
    pub input_shapes: Vec<Option<Vec<u64>>>,
    pub input_types: Vec<String>,
    pub calls: u64,
    pub gpu_ns: Nanos,
    pub flops_per_s: Option<f64>,
}

impl Inputs {
    #[inline]
    pub fn among(args: &Args) -> Option<Self> {
        let text = |ours, pytorchs| match args.get(ours).or_else(|| args.get(pytorchs))? {
            Value::Text(text) => Some(text.clone()),
            _ => None,
        };
        let shapes = text(operator::SHAPES, "Input Dims")?;
        Some(Self { shapes, types: text(operator::TYPES, "Input type") })
    }

    /// The shapes and types of its tensors. PyTorch's profiler lists other inputs too.
    fn parse(&self) -> (Vec<Option<Vec<u64>>>, Vec<String>) {
        let shapes: Vec<serde_json::Value> = serde_json::from_str(&self.shapes).unwrap_or_default();
        let types = self.types.as_deref().unwrap_or_default().trim_matches(['[', ']']).split(',');
        let types = types.map(|name| name.trim().trim_matches('"'));
        let is_tensor =
            |name: &str| self.types.is_none() || !(name.is_empty() || name.starts_with("Scalar"));
        let inputs = shapes.into_iter().zip(types.chain(std::iter::repeat("")));
        inputs
            .filter(|(_, name)| is_tensor(name))
            .map(|(shape, name)| (sizes_in(&shape), name.replace("c10::", "").to_lowercase()))
            .unzip()
    }
}

/// A file that went through a data frame spells sizes as floats, or as text.
fn sizes_in(shape: &serde_json::Value) -> Option<Vec<u64>> {
    let size = |it: &serde_json::Value| it.as_f64().or_else(|| it.as_str()?.parse().ok());
    shape.as_array()?.iter().map(|it| Some(size(it)? as u64)).collect()
}

/// By the operator's name, the `top` that take longest.
pub fn totals(digest: &Digest, top: usize) -> BTreeMap<&Name, Vec<ShapeTotal>> {
    let mut by_shape = BTreeMap::<_, Sum>::new();
    for ((name, inputs), &sum) in &digest.sums.shapes {
        by_shape.entry((name, inputs.parse())).or_default().add(sum);
    }
    let mut totals = BTreeMap::<_, Vec<_>>::new();
    for ((name, (input_shapes, input_types)), Sum { time: gpu_ns, count: calls, .. }) in by_shape {
        let flops = flops(name, &input_shapes).filter(|_| gpu_ns > 0 && calls > 0);
        let flops_per_s = flops.map(|flops| flops * calls as f64 / (gpu_ns as f64 / 1e9));
        let total = ShapeTotal { input_shapes, input_types, calls, gpu_ns, flops_per_s };
        totals.entry(name).or_default().push(total);
    }
    for shapes in totals.values_mut() {
        shapes.sort_by_key(|total| Reverse(total.gpu_ns));
        shapes.truncate(top);
    }
    totals
}

/// A multiplication and an addition for each term of a matrix product. None for other operators.
fn flops(name: &str, shapes: &[Option<Vec<u64>>]) -> Option<f64> {
    let left = match name.strip_prefix("aten::")? {
        "mm" | "bmm" | "_scaled_mm" | "_int_mm" => 0,
        "addmm" | "addmm_" | "baddbmm" | "baddbmm_" | "_addmm_activation" => 1,
        _ => return None,
    };
    let [Some(left), Some(right)] = shapes.get(left..left + 2)? else { return None };
    Some(left.iter().chain([right.last()?]).fold(2.0, |product, &size| product * size as f64))
}
