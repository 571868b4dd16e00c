# These are the public names of version 0.1.0, by module. A name that is released stays, so never remove one.
lorakeet:
  Failure FineTuneJob Reason Spec Status __version__ load_manifest
lorakeet.base:
  Json digest Rule Rule.cel Rule.holds Rule.message exclusive Model Model.dump SpecModel quantity_value as_quantity
  INT32_MAX Count Whole Number Name Quantity
lorakeet.data:
  Jinja Token Format Tokenizer Tokenizer.add_tokens Tokenizer.pad_token Tokenizer.eos_token Tokenizer.chat_template
  Columns Columns.prompt Columns.completion Columns.system Columns.messages Columns.tools Columns.text Columns.input_ids
  Columns.labels Template Template.system Template.prompt Template.completion Template.text Dataset Dataset.uri
  Dataset.secret_ref Dataset.format Dataset.json_key Dataset.subset Dataset.split Dataset.revision Dataset.limit
  Dataset.columns Dataset.template Dataset.response_marker Dataset.chat Dataset.train_on Dataset.max_prompt_length
  Dataset.max_completion_length Dataset.on_too_long Dataset.on_invalid Evaluation Evaluation.fraction
  Evaluation.datasets Evaluation.every_steps Evaluation.keep_best Evaluation.patience
lorakeet.errors:
  Reason Reason.INVALID_SPEC Reason.MODEL_NOT_FOUND Reason.ACCESS_DENIED Reason.INVALID_DATASET
  Reason.OUTPUT_NOT_WRITABLE Reason.OUT_OF_MEMORY Reason.DIVERGED Reason.DEADLINE_EXCEEDED Reason.RETRIES_EXHAUSTED
  WRONG_INPUT Failure Failure.exit_code
lorakeet.job:
  GROUP VERSION KIND PLURAL REQUESTED_AT MAX_NAME_LENGTH RECIPE_FIELDS SECRET_REFS Spec Spec.model Spec.tokenizer
  Spec.datasets Spec.evaluation Spec.lora Spec.training Spec.output Spec.resources Spec.helper_pods Spec.runtime
  Spec.checkpoint Spec.tracking Spec.pod Spec.suspend Spec.pause_at_step Spec.max_retries Spec.active_deadline_seconds
  Spec.ttl_seconds_after_finished Spec.recipe Spec.inputs Spec.input_uris Metadata Metadata.name Metadata.namespace
  FineTuneJob FineTuneJob.api_version FineTuneJob.kind FineTuneJob.metadata FineTuneJob.spec
lorakeet.manifest:
  MAX_MANIFEST_BYTES load_manifest parse_job
lorakeet.memory:
  Size MERGED_SHARD_BYTES Footprint Footprint.block_count Footprint.block_weights Footprint.largest_block
  Footprint.other_weights Footprint.download Footprint.largest_matrix Footprint.trainable_parameters
  Footprint.block_activations Footprint.block_input Footprint.logits Footprint.longest_tokens Footprint.step_tokens
  Footprint.target_share Cut Cut.tokens Cut.recomputed activation_bytes training_bytes
lorakeet.operating:
  Publication Publication.uri Publication.content Publication.secret_ref Output Output.uri Output.secret_ref
  Output.merge Output.publish Output.merges Resources Resources.nodes Resources.gpus Resources.gpu_resource_name
  Resources.cpu Resources.memory HelperPods HelperPods.cpu HelperPods.memory HelperPods.node_selector MaxMemory
  MaxMemory.gpu MaxMemory.cpu Runtime Runtime.strategy Runtime.offload Runtime.max_memory Runtime.attention
  Runtime.activation_checkpointing Runtime.micro_batch_tokens Runtime.compile Runtime.stall_seconds Checkpointing
  Checkpointing.every_steps Checkpointing.every_seconds Checkpointing.keep Wandb Wandb.project Wandb.entity
  Wandb.run_name Mlflow Mlflow.tracking_uri Mlflow.experiment Mlflow.run_name Tensorboard Tracking
  Tracking.log_every_steps Tracking.wandb Tracking.mlflow Tracking.tensorboard
lorakeet.placement:
  GIB Strategy Place GPU_OVERHEAD GPU_USABLE PROCESS_OVERHEAD FULL_SPEED_TOKENS CPU_ACTIVATION_ROOM DISK_HOST_CACHE
  Hardware Hardware.nodes Hardware.devices Hardware.gpu_memory Hardware.host_memory Placement Placement.strategy
  Placement.why Placement.blocks Placement.cut choose_cut place ADVICE estimate
lorakeet.pod:
  EnvVar EnvVar.name EnvVar.value EnvVar.value_from Volume Volume.name Volume.config_map Volume.csi Volume.downward_api
  Volume.empty_dir Volume.ephemeral Volume.persistent_volume_claim Volume.projected Volume.secret VolumeMount
  VolumeMount.name VolumeMount.mount_path VolumeMount.read_only VolumeMount.sub_path VolumeMount.sub_path_expr
  SeccompProfile SeccompProfile.type SeccompProfile.localhost_profile SecurityContext SecurityContext.run_as_user
  SecurityContext.run_as_group SecurityContext.run_as_non_root SecurityContext.fs_group
  SecurityContext.fs_group_change_policy SecurityContext.supplemental_groups SecurityContext.se_linux_options
  SecurityContext.seccomp_profile Pod Pod.image Pod.image_pull_policy Pod.image_pull_secrets Pod.env Pod.env_from
  Pod.service_account_name Pod.security_context Pod.tolerations Pod.priority_class_name Pod.labels Pod.annotations
  Pod.volumes Pod.volume_mounts Pod.node_selector Pod.affinity Pod.runtime_class_name Pod.scheduler_name
  Pod.termination_grace_period_seconds
lorakeet.recipe:
  Positive NotNegative Pretrained Pretrained.uri Pretrained.revision Pretrained.secret_ref BaseModelSpec
  BaseModelSpec.quantization BaseModelSpec.double_quantization BaseModelSpec.dtype BaseModelSpec.trust_remote_code Lora
  Lora.rank Lora.alpha Lora.dropout Lora.target_modules Lora.modules_to_save Lora.rs_lora Lora.dora Lora.init_from
  Training Training.epochs Training.max_steps Training.batch_size Training.max_length Training.learning_rate
  Training.scheduler Training.warmup_ratio Training.warmup_steps Training.weight_decay Training.max_grad_norm
  Training.optimizer Training.seed
lorakeet.reports:
  Stage TASK_VARIABLE REPORT_PREFIX TERMINATION_MESSAGE_BYTES MAX_NOTICES EXIT_INTERRUPTED EXIT_PEER_LOST RunHash run_id
  estimate_for exports_of success_message Task Task.job Task.run_id Notice Notice.reason Notice.message Saved Saved.step
  Saved.attempt Saved.folder Report Report.activity Report.notices Report.run_hash Report.data Report.footprint
  Report.checkpoint Report.progress Report.adapter_sha256 Report.exported Report.failure Report.message Report.record
  Report.to_json Report.to_termination_message Report.parse Report.last_in
lorakeet.status:
  Phase Tally Sha256 MAX_MESSAGE_LENGTH Condition Condition.type Condition.status Condition.reason Condition.message
  Condition.last_transition_time Condition.observed_generation DataCounts DataCounts.examples DataCounts.tokens
  DataCounts.target_tokens DataCounts.truncated DataCounts.skipped DataCounts.eval_examples Progress Progress.step
  Progress.total_steps Progress.percent Progress.epoch Progress.loss Progress.eval_loss Progress.tokens_per_second
  Progress.seconds_remaining Progress.updated_at Progress.summary Progress.time_left Progress.loss_curve Estimate
  Estimate.gpu_memory Estimate.host_memory Checkpoint Checkpoint.step Checkpoint.uri Adapter Adapter.uri Adapter.sha256
  Exported Exported.merged Exported.published Ledger Ledger.request Ledger.checked Ledger.finished Ledger.exported
  Ledger.output_uri Ledger.footprint Ledger.settled Ledger.crashes Ledger.setbacks Ledger.not_before Ledger.last_setback
  Ledger.running_seconds Ledger.running_since Ledger.gpu_seconds Ledger.gpus_held Ledger.gpus_since Ledger.notices
  Status Status.observed_generation Status.last_handled_requested_at Status.phase Status.conditions Status.run_id
  Status.data Status.estimate Status.checkpoint Status.progress Status.adapter Status.exported Status.restarts
  Status.start_time Status.completion_time Status.ledger Status.enter Status.ready utc_now short_duration
lorakeet.uris:
  PVC_ROOT CACHE_VARIABLE STORE_SCHEMES REVISION_NEEDS_HUB ModelUri DataUri OutputUri SecretRef SecretRef.name
  SecretRef.prefix split_uri join_uri without_query
lorakeet.version:
  __version__
lorakeet_cli.main:
  main
lorakeet_trainer.local:
  Crashed on_this_machine check_job train_job export_job
lorakeet_trainer.check:
  RECIPE_VERSION run_hash check
lorakeet_trainer.preview:
  Preview Preview.input_ids Preview.labels Preview.pieces preview
lorakeet_trainer.conversation:
  find_run Conversation Conversation.forget Conversation.prompt_ids Conversation.answer
lorakeet_trainer.pod:
  run main
lorakeet_trainer.train.stage:
  train require_devices
lorakeet_trainer.export.stage:
  Merged Merged.adapter_sha256 Merged.files export
