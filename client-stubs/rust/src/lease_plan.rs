//! The layouts of a model's leases, which are remembered so that a cached lease costs no call.

use std::collections::HashMap;
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use prost::Message;

use crate::connection::{Stub, lock};
use crate::deadline::Deadline;
use crate::{Layout, Model, ModelInfo, Result, v1};

/// Errors would not reveal a reload: a caller whose inputs do not fit sends no request.
const PLAN_LIFE: Duration = Duration::from_secs(1);
const MOST_PLANS: usize = 1024;

pub(crate) struct LeasePlan {
    pub layout: v1::Layout,
    pub split: bool,
    info: ModelInfo,
    made: Instant,
}

/// Keyed by the encoded `LayoutSpec`.
#[derive(Default)]
pub(crate) struct LeasePlans(Mutex<HashMap<Vec<u8>, Arc<LeasePlan>>>);

impl LeasePlan {
    async fn create(model: &Model, layout: &Layout) -> Result<Self> {
        // This refreshes the daemon's description of the model, which `PlanLayout` does not.
        let info = model.describe().await?;
        let send = |mut stub: Stub| async move {
            let request = v1::PlanLayoutRequest {
                layout: Some(v1::LayoutSpec {
                    model: model.name().to_owned(),
                    version: model.version().to_owned(),
                    ..layout.spec.clone()
                }),
                timeout_us: 0,
            };
            stub.plan_layout(request).await
        };
        let response = model.client.ask(Deadline::NEVER, send).await?;
        Ok(Self {
            layout: response.layout.unwrap_or_default(),
            split: layout.spec.split,
            info,
            made: Instant::now(),
        })
    }

    /// What to do about an input of this shape that does not fit.
    pub fn advice_for(&self, shape: &[usize]) -> String {
        let mut most = usize::try_from(self.info.max_batch_size).unwrap_or_default();
        if self.info.stateful {
            most = most.min(1);
        }
        if self.split || most == 0 || shape.first() <= Some(&most) {
            "Lease a larger layout.".to_owned()
        } else if self.info.stateful || self.info.decoupled {
            format!("The model takes a batch of at most {most}.")
        } else {
            format!(
                "The model's max_batch_size is {most}, so lease a larger layout with `split`, \
                 which has the daemon split the rows into batches."
            )
        }
    }
}

impl LeasePlans {
    pub async fn get(&self, model: &Model, layout: &Layout) -> Result<Arc<LeasePlan>> {
        let key = layout.spec.encode_to_vec();
        if let Some(plan) = lock(&self.0).get(&key)
            && plan.made.elapsed() < PLAN_LIFE
        {
            return Ok(Arc::clone(plan));
        }
        let plan = Arc::new(LeasePlan::create(model, layout).await?);
        let mut plans = lock(&self.0);
        if plans.len() >= MOST_PLANS {
            plans.clear();
        }
        plans.insert(key, Arc::clone(&plan));
        Ok(plan)
    }

    pub fn forget(&self) {
        lock(&self.0).clear();
    }
}
