//! Notices when the loaded files change.

use std::sync::Arc;

use crate::Process;

/// The process that something was last shown.
#[derive(Clone, Debug, Default)]
pub struct Latest(Option<Arc<Process>>);

impl Latest {
    /// Takes `process`, and says whether it is another than before.
    pub fn moves_to(&mut self, process: &Arc<Process>) -> bool {
        self.0.replace(process.clone()).is_none_or(|before| !Arc::ptr_eq(&before, process))
    }
}
