from precision_plugin._extras.audit import Audit
