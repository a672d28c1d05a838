apiVersion: v2
name: keyway
description: An HTTP gateway for Kafka that keeps each business key's events in order
type: application
version: 0.2.0
appVersion: 0.2.0
kubeVersion: ">=1.27.0-0"
keywords: [kafka, gateway, ordering]
