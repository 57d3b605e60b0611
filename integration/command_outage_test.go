package integration_test

import (
	"net"
	"strings"
	"testing"
	"time"

	"github.com/dlock/dlock/integration/testbed"
)

// lateServer starts commands while the server refuses connections, as at boot.
func (c cli) lateServer(t *testing.T) {
	proxy, url := c.proxied(t)
	proxy.Refuse()
	c = c.at(url)
	start := time.Now()
	patient := c.start(t, "run", "-w", "25", "late", "--", "echo", "ran")
	brief := c.start(t, "run", "-n", "late", "--", "echo", "ran")
	brief.exits(t, 69).says(t, "unavailable")
	if took := time.Since(start); took < 5*time.Second {
		t.Errorf("gave up after %v", took)
	}
	patient.err.expect(t, "still trying for late: .*unavailable")
	proxy.Heal()
	patient.exits(t, 0).says(t, "ran")
}

// onlyOwnMessages has go-redis fail to dial, which it logs unless it is told not to.
func (c cli) onlyOwnMessages(t *testing.T) {
	listener, err := net.Listen("tcp", "127.0.0.1:0")
	must(t, err)
	defer listener.Close()
	// Nothing listens on the port that a connection goes out from.
	conn, err := net.Dial("tcp", listener.Addr().String())
	must(t, err)
	defer conn.Close()
	p := c.at("redis://"+conn.LocalAddr().String()).run(t, 69, "run", "quiet", "--", "true")
	if p.says(t, "connection refused"); strings.Count(p.err.String(), "\n") != 1 {
		t.Errorf("want one line, got:\n%s", &p.err)
	}
}

// fullServer waits on a Redis that answers, but has no memory for a lock.
func (c cli) fullServer(t *testing.T) {
	s := testbed.Run(t, testbed.Spec{Kind: testbed.Redis})
	tell(t, s.Nodes[0], "CONFIG SET maxmemory 1")
	start := time.Now()
	p := c.at(s.URL()).start(t, "run", "full", "--", "echo", "ran")
	p.err.expect(t, "still trying for full: .*(?:OOM|memory)")
	tell(t, s.Nodes[0], "CONFIG SET maxmemory 0")
	p.exits(t, 0).says(t, "ran")
	if lines := strings.Count(p.err.String(), "\n"); lines > 1+int(time.Since(start)/(10*time.Second)) {
		t.Errorf("it said so %d times:\n%s", lines, &p.err)
	}
}
