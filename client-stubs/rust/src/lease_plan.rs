//! The layouts of a model's leases, which are remembered so that a cached lease costs no call.

use std::collections::HashMap;
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use prost::Message;

use crate::connection::{Stub, lock};
use crate::deadline::Deadline;
use crate::{Layout, Model, Result, v1};

/// Errors would not reveal a reload: a caller whose inputs do not fit sends no request.
const PLAN_LIFE: Duration = Duration::from_secs(1);
const MOST_PLANS: usize = 1024;

pub(crate) struct LeasePlan {
    pub layout: v1::Layout,
    pub split: bool,
    /// 0 if the model does not batch.
    pub max_batch_size: usize,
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
            max_batch_size: usize::try_from(info.max_batch_size).unwrap_or_default(),
            made: Instant::now(),
        })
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
