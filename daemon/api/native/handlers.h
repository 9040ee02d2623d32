// Handles the methods about sessions, leases and inference by calling the broker.
#pragma once

#include "api/native/native_inference.h"
#include "api/transport/router.h"

namespace tensorlease::daemon {

class Handlers {
 public:
  using Reporter = Function<v1::GetStatusResponse(const Caller&, bool brief)>;

  Handlers(Router& router, InferenceContext& context, Reporter report);

 private:
  void OpenSession(const CallPtr& call, const v1::OpenSessionRequest& request);
  void Lease(const CallPtr& call, const v1::LeaseRequest& request);
  void PlanLayout(const CallPtr& call, const v1::PlanLayoutRequest& request);
  void Release(const CallPtr& call, const v1::ReleaseRequest& request);
  void Write(const CallPtr& call, v1::WriteRequest& request);
  void Read(const CallPtr& call, const v1::ReadRequest& request);
  void Infer(const CallPtr& call, v1::InferRequest& request);
  void InferStream(const CallPtr& call, v1::InferStreamRequest& request);
  void Settle(const CallPtr& call, const v1::SettleRequest& request);
  void EndSequence(const CallPtr& call, const v1::EndSequenceRequest& request);
  void GetStatus(const CallPtr& call, const v1::GetStatusRequest& request);
  void Revoke(const CallPtr& call, const v1::RevokeRequest& request);

  void PlanAfresh(const v1::LayoutSpec& spec, Done<v1::Layout> done);

  InferenceContext& context_;
  Loop& loop_;
  Broker& broker_;
  Reporter report_;
  Declarations declarations_;
};

}  // namespace tensorlease::daemon
