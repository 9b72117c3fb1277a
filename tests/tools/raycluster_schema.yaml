# The part of KubeRay's RayCluster v1 that our manifest may use: names, types and what is required. KubeRay's own
# definition is in no package; tests/installs holds this file to it. Pod templates are checked as pods.
type: object
required: [headGroupSpec]
additionalProperties: false
properties:
  rayVersion: {type: string}
  headGroupSpec:
    type: object
    required: [template]
    additionalProperties: false
    properties:
      rayStartParams: &start-parameters {type: object, additionalProperties: {type: string}}
      template: {type: object}
  workerGroupSpecs:
    type: array
    items:
      type: object
      required: [groupName, maxReplicas, minReplicas, template]
      additionalProperties: false
      properties:
        groupName: {type: string}
        replicas: {type: integer}
        minReplicas: {type: integer}
        maxReplicas: {type: integer}
        rayStartParams: *start-parameters
        template: {type: object}
