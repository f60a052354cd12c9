//! ONNX Runtime's own operators, by their names within the domain `com.microsoft`.

use super::{Operator, operators};

operators! { call:
}
