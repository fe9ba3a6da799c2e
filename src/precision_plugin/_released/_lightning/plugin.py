from precision_plugin._released._leftovers import *
