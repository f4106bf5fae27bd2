//! Operators by the shapes of their inputs, and how fast the matrix products among them ran.

use std::cmp::Reverse;
use std::collections::BTreeMap;

use serde::Serialize;

use super::sums::{JobSums, WorkSum};
use crate::analysis::tables::operator_inputs::Shape;
use crate::trace::activity::{Name, Nanos};

/// The calls of one operator with the same inputs. The names of the fields are keys of `--json`.
#[derive(Debug, Serialize)]
pub struct ShapeTotal {
    pub input_shapes: Vec<Shape>,
    pub input_types: Vec<String>,
    pub calls: u64,
    pub gpu_ns: Nanos,
    pub flops_per_s: Option<f64>,
}

/// Returns the `top` shapes with the most time for each operator's name.
pub fn shape_totals(job: &JobSums, top: usize) -> BTreeMap<&Name, Vec<ShapeTotal>> {
    let mut by_shape = BTreeMap::<_, WorkSum>::new();
    for ((name, inputs), &sum) in &job.sums.operator_calls {
        by_shape.entry((name, inputs.tensors())).or_default().add(sum);
    }
    let mut totals = BTreeMap::<_, Vec<_>>::new();
    for ((name, (input_shapes, input_types)), WorkSum { time, count, .. }) in by_shape {
        let mut total =
            ShapeTotal { input_shapes, input_types, calls: count, gpu_ns: time, flops_per_s: None };
        if time > 0 && count > 0 {
            let flops = flops_of_one_call(name, &total.input_shapes);
            total.flops_per_s = flops.map(|flops| flops * count as f64 / (time as f64 / 1e9));
        }
        totals.entry(name).or_default().push(total);
    }
    for shapes in totals.values_mut() {
        shapes.sort_by_key(|total| Reverse(total.gpu_ns));
        shapes.truncate(top);
    }
    totals
}

/// Counts a multiplication and an addition for each term of a matrix product. Returns `None` for
/// any other operator.
fn flops_of_one_call(name: &str, shapes: &[Shape]) -> Option<f64> {
    let first_factor = match name.strip_prefix("aten::")? {
        "mm" | "bmm" | "_scaled_mm" | "_int_mm" => 0,
        "addmm" | "addmm_" | "baddbmm" | "baddbmm_" | "_addmm_activation" => 1,
        _ => return None,
    };
    let [Some(left), Some(right)] = shapes.get(first_factor..first_factor + 2)? else {
        return None;
    };
    Some(left.iter().chain([right.last()?]).fold(2.0, |product, &size| product * size as f64))
}
