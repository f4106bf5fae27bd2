//! Counts the FLOPs and the bytes of one call of a product, a convolution or an attention.
//!
//! A multiplication and an addition count for each term. The bytes are the least that the call can
//! move, which is each input and the output once.

use crate::analysis::tables::operator_inputs::{OperatorInputs, Shape};

/// What one call of an operator has to do.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Arithmetic {
    pub flops: f64,
    pub bytes: f64,
    /// The size of one number of the inputs, which decides the GPU's peak.
    pub element_bytes: u32,
    /// This is true where an argument that traces lack may spare some of the FLOPs. A causal mask
    /// spares half of an attention, and the first layer needs no gradient for its input.
    pub is_upper_bound: bool,
}

/// How an operator's tensors are to be read.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Formula {
    /// The two factors begin at this tensor.
    Product(usize),
    Convolution,
    ConvolutionBackward,
    /// The positions of a sequence lie along this axis.
    Attention(usize),
    AttentionBackward(usize),
}

impl Formula {
    pub fn of_operator(name: &str) -> Option<Self> {
        Some(match name.strip_prefix("aten::")? {
            "mm" | "bmm" | "_scaled_mm" | "_int_mm" => Self::Product(0),
            "addmm" | "addmm_" | "baddbmm" | "baddbmm_" | "_addmm_activation" => Self::Product(1),
            "cudnn_convolution"
            | "cudnn_convolution_transpose"
            | "miopen_convolution"
            | "miopen_convolution_transpose"
            | "miopen_depthwise_convolution"
            | "_conv_depthwise2d" => Self::Convolution,
            "convolution_backward" => Self::ConvolutionBackward,
            "_flash_attention_forward" | "_efficient_attention_forward" => Self::Attention(1),
            "_flash_attention_backward" | "_efficient_attention_backward" => {
                Self::AttentionBackward(1)
            }
            "_cudnn_attention_forward" | "_scaled_dot_product_cudnn_attention" => {
                Self::Attention(2)
            }
            "_cudnn_attention_backward" | "_scaled_dot_product_cudnn_attention_backward" => {
                Self::AttentionBackward(2)
            }
            _ => return None,
        })
    }

    /// Traces lack a convolution's stride, so its output is taken from `next`, the inputs of an
    /// operator just after it. Returns `None` if the shapes do not fit the formula.
    pub fn apply(
        self,
        inputs: &OperatorInputs,
        next: Option<&OperatorInputs>,
    ) -> Option<Arithmetic> {
        let (shapes, types) = inputs.tensors();
        let tensor = |index: usize| shapes.get(index)?.as_deref();
        let (flops, elements) = match self {
            Self::Product(first) => product(tensor(first)?, tensor(first + 1)?)?,
            Self::Convolution => {
                let (input, weight) = (tensor(0)?, tensor(1)?);
                let outputs: Vec<Shape> = next?.tensors().0;
                convolution(input, weight, outputs.first()?.as_deref()?)?
            }
            Self::ConvolutionBackward => {
                let (flops, elements) = convolution(tensor(1)?, tensor(2)?, tensor(0)?)?;
                (2.0 * flops, 2.0 * elements - volume(tensor(0)?))
            }
            Self::Attention(axis) => attention([tensor(0)?, tensor(1)?, tensor(2)?], axis)?,
            Self::AttentionBackward(axis) => {
                // It computes the scores again, and four products for the gradients.
                let (flops, elements) = attention([tensor(1)?, tensor(2)?, tensor(3)?], axis)?;
                (2.5 * flops, 2.0 * elements)
            }
        };
        let typed = if let Self::Product(first) = self { first } else { 0 };
        let element_bytes = types.get(typed).map_or(0, |name| element_bytes(name));
        Some(Arithmetic {
            flops,
            bytes: elements * f64::from(element_bytes),
            element_bytes,
            is_upper_bound: !matches!(self, Self::Product(_) | Self::Convolution),
        })
    }
}

/// Returns the size of a type as PyTorch or its profiler spells it, or 0 if it is not known.
pub fn element_bytes(type_name: &str) -> u32 {
    match type_name {
        "float16" | "half" | "bfloat16" => 2,
        "float32" | "float" => 4,
        "float64" | "double" => 8,
        "int8" | "signed char" => 1,
        name if name.starts_with("float8") => 1,
        _ => 0,
    }
}

fn volume(sizes: &[u64]) -> f64 {
    sizes.iter().map(|&size| size as f64).product()
}

/// This and the next two functions return the FLOPs, and the numbers that are read or written.
fn product(left: &[u64], right: &[u64]) -> Option<(f64, f64)> {
    let (_, rows) = left.split_last()?;
    let columns = *right.last()? as f64;
    Some((2.0 * volume(left) * columns, volume(left) + volume(right) + volume(rows) * columns))
}

fn convolution(input: &[u64], weight: &[u64], output: &[u64]) -> Option<(f64, f64)> {
    let ([batch, channels, area @ ..], [out_batch, out_channels, out_area @ ..]) = (input, output)
    else {
        return None;
    };
    // A transposed convolution has its input's channels first in the weight.
    let has_channels = match *weight {
        [first, second, ..] => {
            first == *out_channels || first == *channels && out_channels.is_multiple_of(second)
        }
        _ => false,
    };
    if batch != out_batch || area.len() != out_area.len() || !has_channels {
        return None;
    }
    // The weight is applied once at each position of the smaller side.
    let positions = *batch as f64 * volume(area).min(volume(out_area));
    Some((2.0 * positions * volume(weight), volume(input) + volume(weight) + volume(output)))
}

fn attention([query, key, value]: [&[u64]; 3], axis: usize) -> Option<(f64, f64)> {
    // Sequences that are packed into three dimensions have lengths that the shapes do not show.
    let (&[batch, one, other, width], &[_, _, _, value_width]) = (query, value) else {
        return None;
    };
    let queries = volume(&[batch, one, other]);
    let flops = 2.0 * queries * *key.get(axis)? as f64 * (width as f64 + value_width as f64);
    Some((flops, volume(query) + volume(key) + volume(value) + queries * value_width as f64))
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::trace::activity::{Arg, operator};

    fn inputs(shapes: &str) -> OperatorInputs {
        let types = Arg::new(operator::TYPES, "[bfloat16, bfloat16, bfloat16, bfloat16]");
        OperatorInputs::from_args(&vec![Arg::new(operator::SHAPES, shapes), types].into()).unwrap()
    }

    fn flops(name: &str, shapes: &str, next: &str) -> Option<f64> {
        Some(Formula::of_operator(name)?.apply(&inputs(shapes), Some(&inputs(next)))?.flops)
    }

    #[test]
    fn a_product_reads_its_factors_and_writes_its_result() {
        let found = Formula::Product(1).apply(&inputs("[[8], [2, 4], [4, 8]]"), None).unwrap();
        assert_eq!((found.flops, found.bytes), (128.0, 2.0 * (8.0 + 32.0 + 16.0)));
    }

    /// The first layer of ResNet-50 has 118 million multiplications for each image.
    #[test]
    fn a_convolutions_stride_shows_in_the_next_operators_input() {
        let layer = "[[1, 3, 224, 224], [64, 3, 7, 7]]";
        let of = |next| flops("aten::cudnn_convolution", layer, next);
        assert_eq!(of("[[1, 64, 112, 112]]"), Some(2.0 * 118_013_952.0));
        assert_eq!(of("[[1, 1000]]"), None);
        assert_eq!(of("[[1, 32, 112, 112]]"), None);
    }

    #[test]
    fn an_attention_has_the_same_flops_in_either_layout() {
        let heads_first = "[[2, 4, 16, 8], [2, 4, 32, 8], [2, 4, 32, 8]]";
        let heads_last = "[[2, 16, 4, 8], [2, 32, 4, 8], [2, 32, 4, 8]]";
        let expected = Some(4.0 * 2.0 * 4.0 * 16.0 * 32.0 * 8.0);
        assert_eq!(flops("aten::_cudnn_attention_forward", heads_first, "[]"), expected);
        assert_eq!(flops("aten::_flash_attention_forward", heads_last, "[]"), expected);
    }
}
