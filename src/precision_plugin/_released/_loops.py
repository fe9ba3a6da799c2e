from precision_plugin._hosts.loops import _Link
