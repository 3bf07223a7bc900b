// c10d's calls that move data, for the classes that override them all.
WorkPtr broadcast(Tensors& tensors, const c10d::BroadcastOptions& options) override;
WorkPtr allreduce(Tensors& tensors, const c10d::AllreduceOptions& options) override;
WorkPtr allreduce_coalesced(Tensors& tensors,
                            const c10d::AllreduceCoalescedOptions& options) override;
WorkPtr reduce(Tensors& tensors, const c10d::ReduceOptions& options) override;
WorkPtr allgather(TensorLists& outputs, Tensors& inputs,
                  const c10d::AllgatherOptions& options) override;
WorkPtr _allgather_base(at::Tensor& output, at::Tensor& input,
                        const c10d::AllgatherOptions& options) override;
WorkPtr allgather_coalesced(TensorLists& outputs, Tensors& inputs,
                            const c10d::AllgatherOptions& options) override;
WorkPtr allgather_into_tensor_coalesced(Tensors& outputs, Tensors& inputs,
                                        const c10d::AllgatherOptions& options) override;
WorkPtr gather(TensorLists& outputs, Tensors& inputs, const c10d::GatherOptions& options) override;
#if ADASUM_HAS_GATHER_INTO_TENSOR
WorkPtr gather_into_tensor(at::Tensor& output, at::Tensor& input,
                           const c10d::GatherOptions& options) override;
#endif
WorkPtr scatter(Tensors& outputs, TensorLists& inputs,
                const c10d::ScatterOptions& options) override;
WorkPtr reduce_scatter(Tensors& outputs, TensorLists& inputs,
                       const c10d::ReduceScatterOptions& options) override;
WorkPtr _reduce_scatter_base(at::Tensor& output, at::Tensor& input,
                             const c10d::ReduceScatterOptions& options) override;
WorkPtr reduce_scatter_tensor_coalesced(Tensors& outputs, Tensors& inputs,
                                        const c10d::ReduceScatterOptions& options) override;
WorkPtr alltoall_base(at::Tensor& output, at::Tensor& input, std::vector<int64_t>& outputSplits,
                      std::vector<int64_t>& inputSplits,
                      const c10d::AllToAllOptions& options) override;
WorkPtr alltoall(Tensors& outputs, Tensors& inputs, const c10d::AllToAllOptions& options) override;
WorkPtr send(Tensors& tensors, int peer, int tag) override;
WorkPtr recv(Tensors& tensors, int peer, int tag) override;
WorkPtr recvAnysource(Tensors& tensors, int tag) override;
