"""OpenVINO's IR, versions 10 and 11: an `.xml` graph and a `.bin` of weights."""
