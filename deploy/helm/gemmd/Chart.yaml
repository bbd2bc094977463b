apiVersion: v2
name: gemmd
description: Lends GPUs to other programs over gRPC, one GPU a pod
type: application
version: 0.2.0
appVersion: 0.2.0
kubeVersion: ">=1.30.0-0"  # For the sleep action of preStop.
