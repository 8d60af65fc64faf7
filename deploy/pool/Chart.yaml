apiVersion: v2
name: tenside
description: A pool of Tenside replicas behind HAProxy, which keeps each session on its replica.
version: 0.1.0
appVersion: 0.1.0
# The proxy's preStop hook is a native sleep.
kubeVersion: ">=1.30.0-0"
