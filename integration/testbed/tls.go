package testbed

import (
	"crypto/ecdsa"
	"crypto/elliptic"
	"crypto/rand"
	"crypto/tls"
	"crypto/x509"
	"crypto/x509/pkix"
	"encoding/pem"
	"errors"
	"net"
	"os"
	"path/filepath"
	"time"
)

type certificates struct {
	ca, server string // PEM; the server's has its key too
	config     *tls.Config
	folder     *localHost // holds the client's files
}

// TLSConfig returns a new client configuration, with the set-up's authority, a
// client certificate and [ServerName]. It is nil without [Spec.TLS].
func (s *Setup) TLSConfig() *tls.Config {
	if s.certs == nil {
		return nil
	}
	return s.certs.config.Clone()
}

// TLSFiles returns the paths of the PEM files that a client needs. They are
// empty without [Spec.TLS].
func (s *Setup) TLSFiles() (ca, cert, key string) {
	if s.certs == nil {
		return "", "", ""
	}
	dir := s.certs.folder.dir
	return filepath.Join(dir, "ca.pem"), filepath.Join(dir, "client.pem"), filepath.Join(dir, "client.key")
}

func (s *Setup) issueCertificates() error {
	ips := []net.IP{net.ParseIP(loopback)}
	for _, n := range s.all() {
		ips = append(ips, net.ParseIP(n.host.ip()))
	}
	// A client picks its certificate by the authority's name, so each has its own.
	ca, err := issue("testbed authority "+rand.Text(), nil, &x509.Certificate{IsCA: true, BasicConstraintsValid: true, KeyUsage: x509.KeyUsageCertSign})
	if err != nil {
		return err
	}
	server, err1 := issue("testbed server", ca, &x509.Certificate{DNSNames: []string{ServerName, "localhost"}, IPAddresses: ips})
	client, err2 := issue("testbed client", ca, &x509.Certificate{})
	if err := errors.Join(err1, err2); err != nil {
		return err
	}
	pair, err := tls.X509KeyPair(client.certPEM, client.keyPEM)
	if err != nil {
		return err
	}
	roots := x509.NewCertPool()
	roots.AppendCertsFromPEM(ca.certPEM)
	folder, err := newLocalHost()
	if err != nil {
		return err
	}
	s.certs = &certificates{
		ca: string(ca.certPEM), server: string(server.keyPEM) + string(server.certPEM), folder: folder,
		config: &tls.Config{RootCAs: roots, Certificates: []tls.Certificate{pair}, ServerName: ServerName},
	}
	caFile, certFile, keyFile := s.TLSFiles()
	return errors.Join(os.WriteFile(caFile, ca.certPEM, 0o600),
		os.WriteFile(certFile, client.certPEM, 0o600), os.WriteFile(keyFile, client.keyPEM, 0o600))
}

type identity struct {
	cert            *x509.Certificate
	key             *ecdsa.PrivateKey
	certPEM, keyPEM []byte
}

// issue makes a key and a certificate, signed by signer or else by itself.
func issue(name string, signer *identity, cert *x509.Certificate) (*identity, error) {
	key, err := ecdsa.GenerateKey(elliptic.P256(), rand.Reader)
	if err != nil {
		return nil, err
	}
	id := &identity{cert: cert, key: key}
	if signer == nil {
		signer = id
	}
	cert.Subject = pkix.Name{CommonName: name}
	// A year each way leaves room for clock jumps.
	cert.NotBefore, cert.NotAfter = time.Now().AddDate(-1, 0, 0), time.Now().AddDate(1, 0, 0)
	certDER, err1 := x509.CreateCertificate(rand.Reader, cert, signer.cert, key.Public(), signer.key)
	keyDER, err2 := x509.MarshalPKCS8PrivateKey(key)
	id.certPEM = pem.EncodeToMemory(&pem.Block{Type: "CERTIFICATE", Bytes: certDER})
	id.keyPEM = pem.EncodeToMemory(&pem.Block{Type: "PRIVATE KEY", Bytes: keyDER})
	return id, errors.Join(err1, err2)
}
